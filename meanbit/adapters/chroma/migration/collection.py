"""One Chroma collection, plain or upgraded, as the store contract sees it."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from chromadb.types import Collection as Model

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.api import Api, RawCollection, Reply, Write, only, rows_of
from meanbit.adapters.chroma.layouts.base import to_distances
from meanbit.adapters.chroma.layouts.compact.in_records.layout import InRecords
from meanbit.adapters.chroma.layouts.compact.search import Compact
from meanbit.adapters.chroma.migration.float_metadata import mend_floats
from meanbit.adapters.chroma.migration.metric import true_metric
from meanbit.adapters.chroma.migration.tuning import tuning_of
from meanbit.adapters.chroma.stored.fence import Fence
from meanbit.adapters.chroma.stored.records import damage, refuse_our_keys, users_part
from meanbit.adapters.chroma.stored.settings import DISTANCES, Schema, users_model
from meanbit.adapters.chroma.wrapper.binding import bind
from meanbit.adapters.contract import (
    Batch,
    Collection,
    Description,
    Id,
    Layout,
    Rounding,
    ScoreScale,
)
from meanbit.core.checks import Floats, slices
from meanbit.core.errors import InputError, SpaceError

# Chroma sorts the whole collection for each page of ids, so a walk takes many at a time.
_WINDOW = 25_000
_USUAL = ["metadatas", "documents", "distances"]
_PARTS = {"metadatas": "payload", "documents": "document", "uris": "uri"}
# Stores from before Chroma 1.0 keep these only in their metadata, and report the defaults.
_OLD_KEYS = {
    "hnsw:M": ("max_neighbors", 16),
    "hnsw:construction_ef": ("ef_construction", 100),
    "hnsw:search_ef": ("ef_search", 100),
}


class ChromaCollection(Collection):
    def __init__(self, api: Api, model: Model, refusal: str | None = None) -> None:
        """`refusal` is why the collection cannot be written, if it cannot."""
        self.api, self.raw, self._refusal = api, RawCollection(api, model.id), refusal
        self.name, self.identity = model.name, str(model.id)
        self._fence = Fence(api, model.id)
        # While fenced: each record as it was first read. None: it did not exist.
        self._as_read: dict[str, Any] | None = None
        self.state = state = run_blocking(bind(api, model))
        if state is None:
            self.dim = model.dimension or 0
            self.metric = run_blocking(true_metric(self.raw, model))
            self.rounding = Rounding(1e-6 * (self.metric == "cosine"))
            self.max_batch = run_blocking(api.write_limit())
            return
        self.dim, self.metric, self.space = state.plan.dim, state.plan.metric, state.space
        self.max_batch = run_blocking(state.batch_rows())
        self.tuning = tuning_of(state, self._check_writable)
        if space := self.space:
            self.layout = Layout.of(space, "float32")
            if space.codec is None and space.invertible:
                self.rounding = Rounding(2e-6, np.float32(2e-6) * np.abs(space.mean))

    @property
    def scale(self) -> ScoreScale:  # type: ignore[override]
        def either_way(value: float) -> float:
            return float(to_distances(value, self.metric))

        return ScoreScale(either_way, either_way)

    def count(self) -> int:
        return run_blocking(self.raw.count())

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        offset, window, place = cursor or (0, None, 0)
        size = min(_WINDOW, self.api.read_limit)
        if window is None:
            window = run_blocking(self.raw.get(limit=size, offset=offset))["ids"]
        ids = window[place : place + limit]
        if place + limit < len(window):
            return ids, (offset, window, place + limit)
        return ids, (offset + size, None, 0) if len(window) == size else None

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        form = None if self.state is None else self.state.form
        reply = run_blocking(self._stored(_names(ids)))
        if self._as_read is not None:
            self._as_read = _contents(_names(ids), reply) | self._as_read
        stale = sound = None
        if not reply["ids"]:
            vectors = np.empty((0, self.dim), np.float32)
        elif form is None:
            vectors = np.asarray(reply["embeddings"], np.float32)
        else:
            vectors, sound = form.originals(reply)
            if check and form.space:
                stale = ~sound
                if sound.any():
                    stale[sound] = form.stale(only(reply, sound), vectors[sound])
            reply["metadatas"] = list(map(users_part, reply["metadatas"]))
        # Chroma gives {} for a record that has only a URI, and refuses {} in a write.
        reply["metadatas"] = [record or None for record in reply["metadatas"]]
        extras = [
            {
                part: value
                for part, value in zip(_PARTS.values(), row, strict=True)
                if value is not None
            }
            for row in zip(*(reply[column] for column in _PARTS), strict=True)
        ]
        present = None if sound is None or sound.all() else sound
        return Batch(reply["ids"], vectors, present, extras, stale=stale)

    async def _stored(self, names: list[str]) -> Reply:
        if self.state:
            return await self.state.read(names, list(_PARTS))
        return await self.raw.get(names, [*_PARTS, "embeddings"])

    def encode(self, batch: Batch) -> dict[str, Any]:
        if batch.present is not None and not batch.present.all():
            raise SpaceError(
                damage(_names(batch.take(np.flatnonzero(~batch.present).tolist()).ids))
            )
        extras = batch.extras or [{}] * len(batch)
        columns: dict[str, Any] = {"ids": _names(batch.ids)}
        for column, part in _PARTS.items():
            columns[column] = [record.get(part) for record in extras]
        if self.state is None or not len(batch):
            return columns | {"embeddings": list(batch.vectors)}
        refuse_our_keys(columns["metadatas"])
        return self.state.stored(self.state.plan.check(batch.vectors), columns)

    def write(self, encoded: Any) -> None:
        self._check_writable()
        for part in slices(len(encoded["ids"]), self.max_batch):
            run_blocking(self._unless_changed(self._replace, rows_of(encoded, part)))
        if isinstance(self.state, InRecords):
            run_blocking(self.state.guard_recall(self.state.form.originals(encoded)[0]))

    def delete(self, ids: Sequence[Id]) -> None:
        self._check_writable()
        run_blocking(self._unless_changed(self._delete, {"ids": _names(ids)}))

    @contextmanager
    def fenced(self) -> Iterator[None]:
        self._check_writable()
        with self._fence.raised():
            self._as_read = {}
            try:
                yield
            finally:
                self._as_read = None

    async def _unless_changed(
        self, change: Callable[[Reply], Awaitable[None]], columns: Reply
    ) -> None:
        """While fenced, leave out the records that were written after the merge read them."""
        as_read, names = self._as_read, columns["ids"]
        if as_read is None or not names:
            return await change(columns)
        async with self._fence.merges_turn():
            now = _contents(names, await self._stored(names))
            columns = only(columns, [as_read.get(name, now[name]) == now[name] for name in names])
            if not (ours := columns["ids"]):
                return None
            try:
                await change(columns)
            finally:
                # A retry must not take half of our own write for an application's.
                as_read |= _contents(ours, await self._stored(ours))

    async def _delete(self, columns: Reply) -> None:
        await (self.state or self.raw).delete(columns["ids"], None)

    async def _replace(self, columns: Reply) -> None:
        await self._clear_leftovers(columns)
        if self.state:
            await self.state.send(Write.UPSERT, columns)
        else:
            await self.raw.send(Write.UPSERT, **columns)
        await mend_floats(self.raw, columns["ids"], columns["metadatas"])

    async def _clear_leftovers(self, columns: Reply) -> None:
        """Chroma's upsert merges. It can erase a key, but never a document or a URI."""
        old = await self.raw.get(columns["ids"], list(_PARTS))
        rows = {name: row for row, name in enumerate(columns["ids"])} if old["ids"] else {}
        doomed = []
        for place, name in enumerate(old["ids"]):
            row = rows[name]
            if any(
                old[c][place] is not None and columns[c][row] is None for c in ("documents", "uris")
            ):
                doomed.append(name)
            elif record := old["metadatas"][place]:
                columns["metadatas"][row] = dict.fromkeys(record) | (
                    columns["metadatas"][row] or {}
                )
        if doomed:
            await self._delete({"ids": doomed})

    def _check_writable(self) -> None:
        if self._refusal:
            raise InputError(self._refusal)

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        if self.state is None:
            return list(run_blocking(self.raw.query(queries, k, []))["ids"])
        effort = {"candidates": candidates} if isinstance(self.state, Compact) else {}
        return list(run_blocking(self.state.query(queries, k, [], 0, **effort))["ids"])

    def ask(self, query: Floats, k: int) -> None:
        if self.state is None:
            run_blocking(self.raw.query(query[None], k, _USUAL))
        else:
            run_blocking(self.state.query(query[None], k, _USUAL, 0))

    def look_up(self, ids: Sequence[Id]) -> None:
        run_blocking(self.raw.get(_names(ids), ["metadatas", "documents", "embeddings"]))

    def model(self) -> Model:
        """The collection's settings as they are now, with nothing of ours."""
        model = run_blocking(self.api.find_by_id(self.raw.id))
        if model is None:
            raise InputError(f"collection {self.name!r} has been deleted")
        return model if self.state is None else users_model(model, self.state.origin.graph)

    def schema(self) -> Schema:
        """What a copy is created with."""
        model = self.model()
        schema, metadata = Schema(model.serialized_schema), model.metadata or {}
        for key, (name, default) in _OLD_KEYS.items():
            if self.state is None and schema.graph.get(name) == default:
                schema.set_graph({name: int(metadata.get(key, default))})
        schema.set_distance(DISTANCES[self.metric])
        return schema

    def describe(self) -> Description:
        return replace(super().describe(), settings=self._settings(), details=self)

    def _settings(self) -> dict[str, Any]:
        schema = self.schema()
        return {
            "metadata": self.model().metadata or {},
            "distance": DISTANCES[self.metric],
            "embedding function": _describe(schema.embedding_function),
            **{name: schema.graph.get(name) for name in ("ef_construction", "ef_search")},
            **{f"index {key}": on for key, on in schema.indexes().items()},
        }

    def adopt(self, source: Description) -> None:
        own = self._settings()
        wanted = own | source.settings
        changes: dict[str, Any] = {"new_metadata": None}
        if wanted["metadata"] != own["metadata"] and (wanted["metadata"] or self.state):
            changes["new_metadata"] = wanted["metadata"]
        if wanted["ef_search"] not in (None, own["ef_search"]):
            changes["new_configuration"] = {"hnsw": {"ef_search": wanted["ef_search"]}}
        if any(value is not None for value in changes.values()):
            self._check_writable()
            modify = self.state.modify(**changes) if self.state else None
            run_blocking(modify or self.api.modify(self.raw.id, **changes))


def _names(ids: Sequence[Id]) -> list[str]:
    return [str(each) for each in ids]


def _contents(names: list[str], reply: Reply) -> dict[str, Any]:
    """For each name, a value that changes with its record. None if there is no such record."""
    embeddings = () if reply["embeddings"] is None else reply["embeddings"]
    vectors = [np.asarray(each).tobytes() for each in embeddings] or reply["ids"]
    records = zip(vectors, *(reply[column] for column in _PARTS), strict=True)
    return dict.fromkeys(names) | dict(zip(reply["ids"], records, strict=True))


def _describe(function: Any) -> str:
    """Its name, and a digest in place of settings that might hold a secret."""
    if not function or function.get("name", "default") == "default":
        return "default"
    digest = hashlib.sha256(json.dumps(function.get("config"), sort_keys=True).encode())
    return f"{function['name']} ({digest.hexdigest()[:8]})"
