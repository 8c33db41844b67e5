"""Records of two collections side by side, and what differs between them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meanbit.adapters.contract import Batch, Collection, Id
from meanbit.core.arrays.sketch import close_rows
from meanbit.migrate.records.id_set import IdSet
from meanbit.migrate.reports import Difference
from meanbit.migrate.runtime.batches import Run, fetch, runs, walk_ids
from meanbit.migrate.runtime.pace import Pace

T = TypeVar("T")

IDS_SHOWN = 10
_DETAILS = {
    "missing": "in the source but not in the target",
    "extra": "in the target but not in the source",
    "our vector": "with our encoding missing, or not what the original vector gives",
    "late write": "changed in the collection that no longer serves, and not yet carried over",
    "conflict": "changed on both sides, and left as they are. Make the sides agree, or keep "
    "what serves with --changes discard",
}


def stale_ids(batch: Batch) -> list[Id]:
    return [] if batch.stale is None else [batch.ids[row] for row in np.flatnonzero(batch.stale)]


def pick(batch: Batch, ids: Iterable[Id]) -> Batch:
    """Those of the batch's records that have one of these ids."""
    wanted = set(ids)
    return batch.take([row for row, key in enumerate(batch.ids) if key in wanted])


def as_kept(collection: Collection, batch: Batch) -> Batch:
    """The batch as it should read back from the collection."""
    return replace(batch, vectors=collection.rounding.coarsen(batch.vectors))


class Pair(NamedTuple):
    """What each of two collections holds for the same ids."""

    ids: list[Id]
    first: Batch
    second: Batch


class Pairs:
    """Every id of a source and its target. A listing is never taken as proof of absence."""

    def __init__(
        self,
        first: Collection,
        second: Collection,
        pace: Pace,
        stage: str,
    ) -> None:
        self.first, self.second, self.pace, self.stage = first, second, pace, stage
        self.listed = [0, 0]
        """How many ids each collection's listing gave."""
        self.found = [0, 0]
        """How many distinct ids each collection returned a record for."""

    def __iter__(self) -> Iterator[Pair]:
        return self.map(lambda pair: pair)

    def map(self, work: Callable[[Pair], T]) -> Iterator[T]:
        """`work` on each pair, in the worker that has read it."""

        def on_run(run: Run) -> tuple[T, int, int]:
            second = partial(fetch, self.second, run.ids, self.pace, check=True)
            pair = Pair(run.ids, run.records(), second())
            return work(pair), len(pair.first), len(pair.second)

        with closing(IdSet()) as seen:
            # The first pass may write, so all of it ends before the second lists.
            for each in (self._of_first(seen), self._only_in_second(seen)):
                for result, in_first, in_second in self.pace.shared(on_run, each):
                    self.found[0] += in_first
                    self.found[1] += in_second
                    yield result

    def _of_first(self, seen: IdSet) -> Iterator[Run]:
        for run in runs(self.first, self.pace, self.stage):
            self.listed[0] += len(run.ids)
            seen.add(ids := seen.lacks(run.ids))
            yield run if len(ids) == len(run.ids) else self._run(ids)

    def _only_in_second(self, seen: IdSet) -> Iterator[Run]:
        for listed in walk_ids(self.second, self.pace, "looking for deletes"):
            self.listed[1] += len(listed)
            if ids := seen.lacks(listed):
                seen.add(ids)
                yield self._run(ids)

    def _run(self, ids: list[Id]) -> Run:
        self.pace.throttle(len(ids))
        return Run(ids, partial(fetch, self.first, ids, self.pace))


def canonical(value: Any) -> str:
    """Equal for equal JSON values. Unlike ==, it tells true from 1 and takes NaN as itself."""
    return json.dumps(value, sort_keys=True, default=repr)


def same_json(left: Any, right: Any) -> bool:
    """Equal, but for the last digit of a float, which some stores' parsers move on every write."""
    if isinstance(left, float) and isinstance(right, float):
        return repr(left) == repr(right) or math.isclose(left, right, rel_tol=2e-15)
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_json(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_json, left, right))
    return canonical(left) == canonical(right)


def differences(first: Batch, second: Batch, *read_from: Collection) -> dict[Id, list[str]]:
    """For each id that differs, in what: "missing" from `second`, "extra", "vector" or a part.

    Vectors may differ only by the rounding of the collections that they were `read_from`.
    """
    rounding = (
        sum(c.rounding.tolerance for c in read_from),
        sum(c.rounding.noise for c in read_from),
    )
    there = {key: row for row, key in enumerate(second.ids)}
    found = {key: ["extra"] for key in there.keys() - set(first.ids)}
    found.update({key: ["missing"] for key in first.ids if key not in there})
    lefts = [row for row, key in enumerate(first.ids) if key in there]
    rights = [there[first.ids[row]] for row in lefts]
    same = close_rows(first.vectors[lefts], second.vectors[rights], *rounding)
    if first.is_bare and second.is_bare:
        return found | {first.ids[lefts[row]]: ["vector"] for row in np.flatnonzero(~same)}
    for left, right, close in zip(lefts, rights, same.tolist(), strict=True):
        kinds = [] if close and has_vector(first, left) == has_vector(second, right) else ["vector"]
        ours, theirs = parts(first, left), parts(second, right)
        if (ours or theirs) and canonical(ours) != canonical(theirs):
            names = sorted(ours.keys() | theirs.keys())
            kinds += [n for n in names if not same_json(ours.get(n), theirs.get(n))]
        if first.others or second.others:
            ours, theirs = other_vectors(first, left), other_vectors(second, right)
            for name in sorted(ours.keys() | theirs.keys()):
                if not _same_array(ours.get(name), theirs.get(name), rounding):
                    kinds.append(f"vector {name!r}")
        if kinds:
            found[first.ids[left]] = kinds
    return found


def has_vector(batch: Batch, row: int) -> bool:
    return batch.present is None or bool(batch.present[row])


def parts(batch: Batch, row: int) -> dict[str, Any]:
    """A record's extras, without the parts that hold nothing."""
    extras = batch.extras[row] if batch.extras else {}
    return {name: part for name, part in extras.items() if part is not None and part != {}}


def other_vectors(batch: Batch, row: int) -> dict[str, Any]:
    return batch.others[row] if batch.others else {}


def _same_array(left: Any, right: Any, rounding: tuple[Any, Any]) -> bool:
    if left is None or right is None or np.shape(left) != np.shape(right):
        return False
    return bool(close_rows(np.atleast_2d(left), np.atleast_2d(right), *rounding).all())


class Findings:
    """Counts differences by kind, and keeps the first few ids of each."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._ids: dict[str, list[Id]] = {}

    def add(self, kind: str, ids: Sequence[Id]) -> None:
        if ids:
            self._counts[kind] = self._counts.get(kind, 0) + len(ids)
            self._ids[kind] = [*self._ids.get(kind, []), *ids[:IDS_SHOWN]][:IDS_SHOWN]

    def get(self, kind: str) -> Difference | None:
        if kind not in self._counts:
            return None
        count = self._counts[kind]
        cause = _DETAILS.get(kind, "in which it differs between source and target")
        detail = f"{count:,} record{'s' * (count != 1)} {cause}"
        return Difference(kind, count, self._ids[kind], detail)

    def all(self) -> list[Difference]:
        return [found for kind in self._counts if (found := self.get(kind))]
