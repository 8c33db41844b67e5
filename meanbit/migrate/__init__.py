"""Plan, copy, verify, cut over and roll back, on any store.

Each function takes a client or a STORE address, then the collection's name.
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
