"""Plan, copy, verify, cut over and roll back, on any store.

Each function takes a client or a STORE address, then the collection's name, and returns a
dataclass. Other arguments are the command line's flags. These recur:

    to: the target, if the function cannot find it.
    vector: the named vector; in a file, the array or column.
    queries: real queries, as an (m, dim) array or a file. With `model` or `embed`, texts.
    recall: the target for recall@10.
    max_rate, workers: the most rows a second; on a Qdrant server, ranges of ids to read at once.
    progress: is called with a `Progress`.

Bad input raises `InputError` before anything is written, and a failed check `CheckFailed`.
"""

from meanbit.migrate.commands.cutover import cutover
from meanbit.migrate.commands.diagnose import diagnose
from meanbit.migrate.commands.drift import drift
from meanbit.migrate.commands.evaluate import evaluate
from meanbit.migrate.commands.finish import finish
from meanbit.migrate.commands.migrate import migrate
from meanbit.migrate.commands.plan import plan
from meanbit.migrate.commands.rollback import rollback
from meanbit.migrate.commands.status import status
from meanbit.migrate.commands.tune import tune
from meanbit.migrate.commands.upgrade import upgrade
from meanbit.migrate.commands.verify import verify
from meanbit.migrate.reports import Progress, Refused

__all__ = [
    "Progress",
    "Refused",
    "cutover",
    "diagnose",
    "drift",
    "evaluate",
    "finish",
    "migrate",
    "plan",
    "rollback",
    "status",
    "tune",
    "upgrade",
    "verify",
]
