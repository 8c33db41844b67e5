"""The store contract: all that migration, diagnosis and evaluation ask of a backend.

An adapter subclasses `Store` and `Collection`, and adds the parts that its backend has. Each method
is a single step. A process may be killed inside any of them, and the same call must then finish
the job. Retries, batch sizes, locks, state, comparing and merging live in `meanbit.migrate`.

A message names an option by its keyword in backticks, as `to` or `codec=rotated`. The command line
shows it as a flag.
"""

from meanbit.adapters.contract.collection import (
    Collection,
    Description,
    InPlace,
    Part,
    Relabelled,
    Rounding,
    ScoreScale,
    Spare,
    Tunable,
    TunedByCandidates,
    TunesItself,
)
from meanbit.adapters.contract.layout import Assessment, Capabilities, Check, Layout, Option
from meanbit.adapters.contract.records import Batch, Id
from meanbit.adapters.contract.store import (
    Aliases,
    Application,
    Folders,
    Move,
    Notes,
    NotFound,
    Removal,
    Renames,
    Store,
)

__all__ = [
    "Aliases",
    "Application",
    "Assessment",
    "Batch",
    "Capabilities",
    "Check",
    "Collection",
    "Description",
    "Folders",
    "Id",
    "InPlace",
    "Layout",
    "Move",
    "NotFound",
    "Notes",
    "Option",
    "Part",
    "Relabelled",
    "Removal",
    "Renames",
    "Rounding",
    "ScoreScale",
    "Spare",
    "Store",
    "Tunable",
    "TunedByCandidates",
    "TunesItself",
]
