"""What an adapter gives the conformance suite.

Add a file named `driver_*.py` here with a list `DRIVERS`, one entry for each stored layout.
A driver only translates: every check is in a `test_*.py` beside it.
"""

import importlib
from abc import ABC, abstractmethod
from pathlib import Path


class Subject(ABC):
    """One collection or index, used through the backend's own interface.

    Ids are small ints, tags are ints from 0 to 3, and vectors are float32 (n, dim).
    """

    @abstractmethod
    def upsert(self, ids, vectors, tags):
        """Insert or replace. Hand `vectors` to the backend unchecked: some are bad on purpose."""

    @abstractmethod
    def delete(self, ids):
        """Remove ids that exist."""

    @abstractmethod
    def search(self, queries, k, tag=None):
        """For each query, a list of (id, score), best first and without padding.

        Scores are in `Space.score`'s convention: cosine, dot or minus squared distance.
        With a tag, only records that have it, by the backend's own filter or selector.
        """

    @abstractmethod
    def read(self, ids):
        """The vectors of ids that exist, in that order."""

    @abstractmethod
    def count(self):
        """The number of records."""

    def reopen(self):
        """Forget all that is in memory, and open the stored form as a new process would."""
        raise NotImplementedError

    def bypass_upsert(self, ids, vectors, tags):
        """Add new ids as a client without the wrapper would. It may raise."""
        raise NotImplementedError

    def damage(self):
        """Corrupt or erase the stored Space, every copy of it. `reopen` follows."""
        raise NotImplementedError

    def space(self):
        """The Space in use, or None for a stream that is not yet frozen."""
        raise NotImplementedError

    def tune(self, queries):
        """Tune for a recall@10 of 0.95, as a user would."""
        raise NotImplementedError

    def candidates(self):
        """The stored effort of a search for ten hits."""
        raise NotImplementedError

    def close(self):
        return


class Driver(ABC):
    name: str
    metrics = ("cosine", "dot", "euclid")
    codecs: dict
    """For each kind of score that this layout serves, the codec to fit (None: centred floats)."""
    tolerance = 1e-4
    """How far a score may lie from the exact one, as a share of the largest score or of 1."""
    refusal = ()
    """What the backend raises for a write past the wrapper, if it refuses one."""
    reads_space_on_opening = True
    """Otherwise on the first search or write."""
    lacks = frozenset()
    """Names of `Subject` methods that this layout cannot offer. Their checks are skipped."""

    @abstractmethod
    def plain(self, folder, dim, metric):
        """An empty Subject with nothing of meanbit's. `folder` is new and empty."""

    @abstractmethod
    def upgraded(self, folder, space):
        """An empty, wrapped Subject in this Space or PendingSpace. `folder` is new and empty."""


def every_driver():
    return [
        driver
        for path in sorted(Path(__file__).parent.glob("driver_*.py"))
        for driver in importlib.import_module(f"integration.conformance.{path.stem}").DRIVERS
    ]
