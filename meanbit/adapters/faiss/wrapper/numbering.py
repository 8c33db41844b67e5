"""FAISS's ids and selectors, in terms of an engine's keys."""

from dataclasses import dataclass, field, replace
from typing import Any

import faiss
import numpy as np

from meanbit.core.checks import Ids
from meanbit.core.errors import InputError


@dataclass(frozen=True)
class Numbering:
    """A flat FAISS index closes up its ids after a removal, and callers rely on that.

    An engine's keys never change, so an id is its key less the `removed` keys below it.
    """

    renumbers: bool
    removed: Ids = field(default_factory=lambda: np.empty(0, np.int64))

    def __post_init__(self) -> None:
        self._gaps: Ids
        object.__setattr__(self, "_gaps", self.removed - np.arange(len(self.removed)))

    def ids(self, keys: Ids) -> Ids:
        return keys - np.searchsorted(self.removed, keys) if len(self.removed) else keys

    def keys(self, ids: Ids) -> Ids:
        return ids + np.searchsorted(self._gaps, ids, "right") if len(self.removed) else ids

    def without(self, keys: Ids) -> "Numbering":
        if not self.renumbers:
            return self
        keys = np.sort(keys)
        places = np.searchsorted(self.removed, keys)
        return replace(self, removed=np.insert(self.removed, places, keys))


def selector_in(params: Any) -> Any:
    """The selector of FAISS search parameters, wherever they nest it."""
    while params is not None:
        if not isinstance(params, faiss.SearchParameters):
            raise InputError(f"params must be faiss.SearchParameters, got {type(params).__name__}")
        if params.sel is not None:
            return params.sel
        params = getattr(params, "base_index_params", None) or getattr(params, "index_params", None)
    return None


def selector_of(ids: Ids) -> Any:
    """A bitmap where the ids are dense enough, since that is far quicker to build and to ask."""
    top = int(ids.max(initial=0))
    if top > 256 * len(ids) + (1 << 20):
        return faiss.IDSelectorBatch(ids)
    marked = np.zeros(top + 1, np.bool_)
    marked[ids] = True
    return faiss.IDSelectorBitmap(np.packbits(marked, bitorder="little"))


class SelectorProbe:
    """Asks any selector about many ids in one call, through an index of identical 1-byte codes."""

    def __init__(self, ids: Ids) -> None:
        self._index = faiss.IndexBinaryIDMap(faiss.IndexBinaryFlat(8))
        self._index.add_with_ids(np.zeros((len(ids), 1), np.uint8), ids)

    def members(self, selector: Any) -> Ids:
        params = faiss.SearchParameters(sel=selector)
        return np.asarray(self._index.range_search(np.zeros((1, 1), np.uint8), 1, params=params)[2])
