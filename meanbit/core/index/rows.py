"""What an index holds beside its codes, whatever searches those."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from meanbit.core.arrays.exact import lengths
from meanbit.core.arrays.ranges import Hits
from meanbit.core.checks import MAX_K, Codes, Floats, Ids, as_ids, slices
from meanbit.core.codecs import SIGN_CODECS
from meanbit.core.index.folder import Saved
from meanbit.core.index.id_map import MAX_ROWS, IdMap, are_set, with_set
from meanbit.core.index.vector_file import VectorFile
from meanbit.core.recall.effort import Effort
from meanbit.core.recall.guard import Watch
from meanbit.core.space.space import Space
from meanbit.core.storage import take

_NEAR_THE_MEAN = 0.5  # Of the usual distance from it.
_CACHED_ROWS = 512
_OUTLIERS = "strays"  # The stored array's name.


@dataclass(frozen=True)
class Tuning:
    """What `Index.tune` chose, and the recall@k that it measured with `rows` in the index."""

    candidates: Annotated[int, Meta(ge=1, le=2 * MAX_ROWS)]
    probed_share: Annotated[float, Meta(gt=0, le=1)]
    recall: float
    target: Annotated[float, Meta(gt=0, le=1)]
    k: Annotated[int, Meta(ge=1, le=MAX_K)]
    rows: Annotated[int, Meta(ge=1, le=MAX_ROWS)]
    real_queries: bool
    foreseen_misses: Annotated[float, Meta(ge=0, le=1)] | None = None
    """What the guard's probes missed, and may miss among new rows."""
    raised: bool = False
    """Whether new rows have since needed more effort, which the first two fields include."""

    @cached_property
    def effort(self) -> Effort:
        return Effort(self.candidates, self.probed_share).guarded(self.target)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows(ABC):
    """Rows are numbered by slot. A write gives a new object."""

    space: Space
    vectors: VectorFile | None
    id_map: IdMap = field(default_factory=IdMap)
    outliers: Ids = field(default_factory=lambda: np.zeros(0, np.int64))
    """Slots that codes cannot place. Every search scores them exactly."""
    tuning: Tuning | None = None
    tuning_queries: Floats | None = None
    watch: Watch = field(default_factory=Watch)

    @property
    @abstractmethod
    def wasteful(self) -> bool:
        """Whether it is time for `compacted`."""

    @abstractmethod
    def codes(self, slots: Ids) -> Any: ...

    @abstractmethod
    def effort(self, k: int) -> Effort:
        """The tuned effort, adjusted to `k` and to growth; or a generous one."""

    @abstractmethod
    def cheapest(self, k: int, passes: Callable[[Effort], bool]) -> Effort: ...

    @abstractmethod
    def _with_codes(self, codes: Any) -> Self: ...

    @abstractmethod
    def _with_live_codes(self) -> Self: ...

    @abstractmethod
    def _by_codes(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> Hits: ...

    def settled(self) -> Self:
        """As searches will find it in the long run."""
        return self

    def ready_to_tune(self, queries: Floats | None) -> Self:
        return self

    def appended(self, rows: Floats | None, codes: Any, ids: Ids) -> Self:
        vectors, outliers = self.vectors, self.outliers
        if vectors is not None and rows is not None:
            for part in slices(len(rows), _CACHED_ROWS):
                if (far := self._outlying(rows[part])).any():
                    first = self.id_map.count + part.start
                    outliers = np.append(outliers, first + np.flatnonzero(far))
            vectors = vectors.appended(rows)
        id_map = self.id_map.appended(ids)
        return replace(self._with_codes(codes), id_map=id_map, vectors=vectors, outliers=outliers)

    def with_rows_of(self, other: Self, slots: Ids) -> Self:
        """With these rising slots of another state appended, just as it holds them."""
        if not len(slots):
            return self
        vectors, far = self.vectors, np.flatnonzero(np.isin(slots, other.outliers))
        if vectors is not None and other.vectors is not None:
            vectors = vectors.with_rows_of(other.vectors, slots)
        return replace(
            self._with_codes(other.codes(slots)),
            id_map=self.id_map.appended(other.id_map.ids_of(slots)),
            vectors=vectors,
            outliers=np.append(self.outliers, self.id_map.count + far),
        )

    def _outlying(self, rows: Floats) -> NDArray[np.bool_]:
        space = self.space
        far = space.transform.outliers(rows)
        if space.codec in SIGN_CODECS and (space.metric, space.scores) == ("euclid", "original"):
            # A row near the mean is near every query, and its signs point anywhere.
            far |= lengths(rows - space.mean)[:, 0] < _NEAR_THE_MEAN * space.spread**0.5
        return far

    def renumbered(self) -> Self:
        """Without dead slots. The caller gives it the vectors of `id_map.live_slots()`."""
        live = self.id_map.live_slots()
        id_map = IdMap.of(self.id_map.ids_of(live), self.id_map.next_id)
        outliers = np.flatnonzero(np.isin(live, self.outliers))
        return replace(self._with_live_codes(), id_map=id_map, outliers=outliers)

    def compacted(self) -> Self:
        vectors = self.vectors
        if vectors is not None and self.id_map.live < self.id_map.count:
            vectors = vectors.only(self.id_map.live_slots())
        return replace(self.renumbered(), vectors=vectors)

    def search(self, queries: Floats, k: int, effort: Effort, skip: Codes) -> Hits:
        """Scores and slots. `queries` are float32 rows of the right width, but may be unchecked."""
        if self.vectors is None or not len(self.outliers):
            return self._by_codes(queries, k, effort, skip)
        exact = self.exactly(queries, k, self.outliers[~are_set(skip, self.outliers)])
        coded = self._by_codes(queries, k, effort, with_set(skip, self.outliers))
        return best_of(np.hstack([exact[0], coded[0]]), np.hstack([exact[1], coded[1]]), k)

    def exactly(self, queries: Floats, k: int, slots: Ids) -> Hits:
        assert self.vectors is not None
        return self.vectors.search_exactly(self.space.prepare_queries(queries), slots, k)

    def saved(self, settings: dict[str, Any], arrays: dict[str, Any], attachment: bytes) -> Saved:
        """These settings and arrays, with those that every index stores. None is left out."""
        arrays = arrays | {
            _OUTLIERS: self.outliers,
            "dead": np.flatnonzero(~self.id_map.alive()),
            "tuning_queries": self.tuning_queries,
            "attachment": np.frombuffer(attachment, np.uint8),
        }
        present = {name: array for name, array in arrays.items() if array is not None}
        settings = settings | {"tuning": msgspec.to_builtins(self.tuning)}
        return Saved(self.space, settings, present, self.vectors)

    def restored(self, saved: Saved, ids: Ids, next_id: int = 0) -> tuple[Self, bytes]:
        """With what `saved` added; and the attachment. Call it within `storage.parsing`."""
        space, settings, arrays, vectors = saved
        as_ids(np.delete(ids, arrays["dead"]), unique=True)
        id_map = IdMap.of(as_ids(ids), next_id).without(arrays["dead"])
        if vectors is not None and len(vectors) != id_map.count:
            raise ValueError("it has more or fewer vectors than codes")
        arrays = {_OUTLIERS: self.outliers, **arrays}
        outliers = as_ids(take(arrays, _OUTLIERS, np.int64, None), unique=True)
        if outliers.max(initial=-1) >= id_map.count:
            raise ValueError("an outlier's slot does not exist")
        asked = arrays.get("tuning_queries")
        whole = replace(
            self,
            vectors=vectors,
            id_map=id_map,
            outliers=outliers,
            tuning=msgspec.convert(settings["tuning"], Tuning | None),
            tuning_queries=None if asked is None else space.check(asked).copy(),
        )
        return whole, take(arrays, "attachment", np.uint8, None).tobytes()


def best_of(scores: Floats, slots: Ids, k: int) -> Hits:
    """Ties go to the lower slot, as they do in rescoring."""
    rows, best = np.arange(len(scores))[:, None], np.lexsort((slots, -scores))[:, :k]
    return scores[rows, best], slots[rows, best]
