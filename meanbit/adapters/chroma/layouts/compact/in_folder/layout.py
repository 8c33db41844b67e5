"""Compact search in a folder: the `Index` ranks the hits, and Chroma gives only their records."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

import numpy as np

from meanbit.adapters.chroma._internals import kept_with
from meanbit.adapters.chroma.api import RawCollection, Reply, Write, rows_of
from meanbit.adapters.chroma.layouts.compact.filters import Where
from meanbit.adapters.chroma.layouts.compact.in_folder.files import VectorFiles
from meanbit.adapters.chroma.layouts.compact.in_folder.keeper import Keeper
from meanbit.adapters.chroma.layouts.compact.search import STEP_VALUES, Asked, Compact, Hits
from meanbit.adapters.chroma.stored.companion import Companion, Origin
from meanbit.adapters.chroma.stored.records import SealedForm
from meanbit.core.checks import MAX_K, Floats, Ids, slices
from meanbit.core.index.filters import Filter
from meanbit.core.recall.effort import generous_candidates
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

# Searches look past deleted records, until that has cost about as much as listing the rest.
_WASTED_SHARE, _LEAST_WASTED = 1 / 16, 256


class _Keepers(WeakValueDictionary[UUID, Keeper]):
    pass


class _TooManyGone(Exception):
    pass


class InFolder(Compact):
    form: SealedForm

    def __init__(
        self,
        raw: RawCollection,
        companion: Companion,
        origin: Origin,
        plan: Space | PendingSpace,
        path: Path,
    ) -> None:
        super().__init__(raw, companion, origin, plan)
        keepers = kept_with(raw.api.engine, _Keepers)
        self.keeper = keepers.setdefault(raw.id, Keeper(raw, path, plan.dim))
        self.keeper.space = self.space or self.keeper.space
        self.keeper.check()
        self._wasted = 0

    def _form(self, space: Space | None) -> SealedForm:
        return SealedForm(self.plan.dim, space)

    async def _adopt(self, space: Space) -> None:
        self.keeper.space = space
        await super()._adopt(space)

    async def batch_rows(self) -> int:
        """No vector goes to Chroma, which rewrites its list of ids after each large request."""
        return await self.api.write_limit()

    def _users_parts(self, records: list[Any]) -> list[Any]:
        return records

    def stored(self, vectors: Floats, columns: dict[str, Any]) -> dict[str, Any]:
        seals, space = self.form.encode(columns["ids"], vectors)[0], self.space
        codes = space.encode(vectors) if space else None
        return columns | {"embeddings": list(seals), "vectors": vectors, "codes": codes}

    async def send(self, method: Write, columns: dict[str, Any]) -> None:
        self.keeper.write(method, columns)

    async def _update_records(self, method: Write, columns: dict[str, Any]) -> None:
        for part in slices(len(columns["ids"]), await self.api.write_limit()):
            self.keeper.update_records(method, rows_of(columns, part))

    async def delete(self, ids: Sequence[str] | None, limit: int | None, **filters: Any) -> int:
        return self.keeper.delete(ids, limit, **filters)

    async def read(
        self, ids: Sequence[str] | None, columns: Sequence[str], **filters: Any
    ) -> Reply:
        with self.keeper.reading() as files:
            reply = self.keeper.with_seals(ids, columns, **filters)
            return reply | {"vectors": files.vectors(reply["ids"])}

    def candidates(self, k: int) -> int | None:
        with self.keeper.reading() as files:
            space, tuned = self.space, files.index.tuned_candidates(k)
            return None if space is None else tuned or generous_candidates(space, k)

    async def load(self, max_age: float) -> int:
        return self.keeper.size()

    async def _nearest(
        self, queries: Floats, asked: Asked, ids: Sequence[str] | None, where: Where | None
    ) -> list[Hits]:
        keeper = self.keeper
        while True:
            try:
                with keeper.reading() as files:
                    if where is not None and ids is None:
                        allow = await keeper.matches.of(where, files, keeper.commits.foreign())
                    elif (among := await self._matching(ids, where)) is not None:
                        allow = (keys := files.names.keys(among))[keys >= 0]
                    else:
                        allow = None
                    return self._best(files, queries, asked, allow, asked.k)
            except _TooManyGone:
                keeper.sweep()
                self._wasted = 0

    def _best(
        self,
        files: VectorFiles,
        queries: Floats,
        asked: Asked,
        allow: Ids | Filter | None,
        width: int,
    ) -> list[Hits]:
        """The best `asked.k` whose records are there and sound, of the nearest `width` or more."""
        found: list[Hits] = []
        short = []
        # Until a stream freezes, its codes mean nothing.
        candidates = asked.candidates if asked.rows else max(1, len(files.index))
        width = max(1, min(width, len(files.index), MAX_K))
        for part in slices(len(queries), max(1, STEP_VALUES // (width * self.plan.dim))):
            scores, keys = files.index.search(
                queries[part], width, allow=allow, candidates=candidates
            )
            if self.plan.metric == "euclid" and files.index.space.metric == "cosine":
                scores = 2 * scores - 2
            lists = keys.tolist()
            records, rows = self._records(files, {key for each in lists for key in each}, asked)
            for listed, scored in zip(lists, scores.tolist(), strict=True):
                kept = [rows[key] for key in listed if key in rows]
                if len(kept) < width:
                    scored = list(compress(scored, map(rows.__contains__, listed)))
                if len(kept) < asked.k and listed[-1] >= 0:
                    short.append(len(found))
                found.append(Hits(records, kept[: asked.k], scored[: asked.k]))
        if short and width < min(len(files.index), MAX_K):
            wider = self._best(files, queries[short], asked, allow, 4 * width)
            for row, hits in zip(short, wider, strict=True):
                found[row] = hits
        return found

    def _records(
        self, files: VectorFiles, wanted: set[int], asked: Asked
    ) -> tuple[Reply, dict[int, int]]:
        """The records of these keys, and the row there of each key whose record is sound."""
        listed = sorted(wanted - {-1})
        if not listed:
            return {column: [] for column in ("ids", *asked.columns)}, {}
        key_of = dict(zip(files.names.names(np.array(listed)), listed, strict=True))
        records = self.keeper.with_seals(list(key_of), asked.columns)
        keys = [key_of[name] for name in records["ids"]]
        if len(keys) < len(listed):
            self._wasted += len(listed) - len(keys)
            if self._wasted > max(_LEAST_WASTED, _WASTED_SHARE * len(files.index)):
                raise _TooManyGone
        vectors = files.index.reconstruct(np.array(keys, np.int64))
        sound = self.form.sound(records, vectors)
        if not sound.all():
            self.keeper.reported.report(list(compress(records["ids"], ~sound)))
        records["vectors"] = vectors if asked.vectors else None
        return records, dict(compress(zip(keys, range(len(keys)), strict=True), sound.tolist()))
