"""One vector of a Qdrant collection, as the store contract sees it."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from qdrant_client import models

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import (
    Batch,
    Collection,
    Description,
    Id,
    InPlace,
    Layout,
    Rounding,
    ScoreScale,
    Spare,
)
from meanbit.adapters.qdrant.migration import settings
from meanbit.adapters.qdrant.migration.connection import Connection
from meanbit.adapters.qdrant.migration.quantization import chosen_for
from meanbit.adapters.qdrant.migration.searches import Searches
from meanbit.adapters.qdrant.stored import added_vector, fill, schema
from meanbit.adapters.qdrant.stored.companion import Companion
from meanbit.adapters.qdrant.stored.points import by_name, stored_matrix
from meanbit.adapters.qdrant.stored.record import Entry, Record
from meanbit.adapters.qdrant.stored.state import AddedVector, Context
from meanbit.adapters.qdrant.wrapper import guard, reads, recovery
from meanbit.adapters.qdrant.wrapper.query_inputs import nearest
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.space.space import Space

_POINT = models.PointStruct(id=0, vector={})


class QdrantCollection(Collection, InPlace):
    def __init__(
        self, connection: Connection, name: str, identity: str, vector: str | None
    ) -> None:
        self.connection, self.client, self.api = connection, connection.client, connection.api
        self.name, self.identity = name, identity
        self.config = self.client.get_collection(identity).config
        self.setup = run_blocking(Context(self.api).setup(identity))
        self._context = Context(self.api)
        vectors = schema.users_vectors(self.config.params.vectors)
        upgraded = self.setup.user_vector if self.setup.record else None
        if upgraded is not None and vector not in (None, upgraded):
            raise InputError(
                f"{name!r} is upgraded on its vector {upgraded!r}, and a collection has one Space. "
                "Leave `vector` out"
            )
        self.user_vector = schema.choose_vector(vectors, vector if upgraded is None else upgraded)
        self.vector = self.user_vector or None
        self.params = vectors[self.user_vector]
        self.dim, self.metric = self.params.size, schema.METRICS[self.params.distance]
        self._use(self.setup.active)
        tolerance, noise = map(max, zip(*map(_rounding, vectors.values()), strict=True))
        self.rounding = Rounding(tolerance, noise)
        # A stream has no Space yet to stand beside.
        self.in_place = None if self.setup.pending else self
        if self.metric == "euclid":
            self.scale = ScoreScale(lambda x: -(x**2), lambda x: math.sqrt(max(0.0, -x)))
        if schema.datatype(self.params).startswith("turbo"):
            self.lossy = f"{name!r} keeps its vectors as TurboQuant codes only."
        self._sharded = self.config.params.sharding_method == models.ShardingMethod.CUSTOM
        self._last_read: dict[Id, Any] | None = None
        self._limits = schema.limits_of(self.config)
        if self._limits.search_allow_exact is False or self._limits.require_tenant_filter:
            raise InputError(
                f"strict mode forbids counting or listing all of {name!r}. For the time being, "
                "set search_allow_exact=True and require_tenant_filter=False"
            )
        values = self.dim + sum(each.size for each in vectors.values())
        self.max_batch = fill.batch_limit(self.config, values, 1024)
        self._guarding = threading.Lock()
        own = schema.dense_vectors(self.config.params.vectors)[self.user_vector]
        self.is_exact = self.api.is_local
        serves = self.ours and (self.ours.ranks or self.ours.space.scores == "centred")
        if serves and not (self.api.is_local or schema.is_graphless(own)):
            self.spare = _OriginalGraph(self)

    def _use(self, ours: AddedVector | None) -> None:
        self.ours = ours
        self.searches = Searches(self._context, self.setup, self.user_vector, ours)
        if ours is not None:
            self.space = space = ours.space
            self.tuning = self.searches
            kind = ours.entry.quantization
            index = None if kind in ("binary", "turbo", "none") else kind
            self.layout = replace(Layout.of(space, "float32", index), code_bytes=None)

    def carries(self, fingerprint: str) -> bool:
        return any(ours.entry.fingerprint == fingerprint for ours in self.setup.written)

    def remember(self) -> Any:
        memory = self.params.memory
        placement = {"memory": memory.value} if memory else {"on_disk": bool(self.params.on_disk)}
        tuning = self.ours and self.ours.entry.model_dump(include={"candidates", "k"})
        return {"placement": placement, "tuning": tuning}

    def extend(self, space: Space, index: str | None = None) -> Collection:
        schema.check_fits(space, self.params)
        name, api, run = self.identity, self.api, run_blocking
        setup = run(Context(self.api).setup(name))
        ours = next((each for each in setup.written if each.space == space), None)
        if ours is None:
            ours = AddedVector(self.entry_for(space, index), space, self.user_vector)
            active = setup.active.entry if setup.active else None
            companion = Companion(api, name)
            run(companion.create(self.config.params.replication_factor))
            run(companion.save_space(space))
            record = Record(vector=self.user_vector, active=active, next=ours.entry)
            run(companion.save_record(record))
            run(added_vector.drop_other_vectors(api, name, [each.name for each in record.entries]))
        run(added_vector.add_vector(api, name, ours))
        return InPlaceView(self, space.fingerprint)

    def entry_for(self, space: Space, index: Any) -> Entry:
        """With the quantization that `index` names, or that measures best on these vectors."""
        if index is not None:
            return Entry.of(space, index)
        chosen = chosen_for(self.api, self.identity, self.user_vector, space, self.max_batch)
        return Entry.of(space, run_blocking(chosen))

    def count(self) -> int:
        return int(self.client.count(self.identity, exact=True).count)

    def list_ids(self, cursor: Any, limit: int) -> tuple[list[Id], Any]:
        limit = min(limit, self._limits.max_query_limit or limit)
        points, cursor = self._scroll(cursor, limit, with_payload=False)
        return [point.id for point in points], cursor

    def read(self, ids: Sequence[Id], *, check: bool = False) -> Batch:
        points = self.client.retrieve(self.identity, list(ids), with_vectors=True)
        if self._last_read is not None:
            self._last_read |= _contents(ids, points)
        return self._batch(points, check)

    def scan(self, cursor: Any, limit: int, *, check: bool = False) -> tuple[Batch, Any]:
        points, cursor = self._scroll(cursor, min(limit, self.max_batch), with_vectors=True)
        return self._batch(points, check), cursor

    def _scroll(self, cursor: Any, limit: int, **wanted: bool) -> tuple[list[Any], Any]:
        if cursor is None:
            self.connection.await_queue(self.identity)
        points, cursor = self.client.scroll(self.identity, limit=limit, offset=cursor, **wanted)
        if self._sharded:
            self._check_unique([point.id for point in points])
        return points, cursor

    def _check_unique(self, ids: list[Any]) -> None:
        """A listing shows one point for each id, so a copy would lack the others."""
        listed = models.Filter(must=[models.HasIdCondition(has_id=ids)])
        if ids and self.client.count(self.identity, listed, exact=True).count > len(ids):
            raise InputError(
                f"{self.name!r} has the same id under several shard keys, between {ids[0]} and "
                f"{ids[-1]}. Give each point an id of its own first"
            )

    def _batch(self, points: list[models.Record], check: bool) -> Batch:
        ids: list[Any] = [point.id for point in points]
        originals, present = stored_matrix(points, self.user_vector, self.dim)
        extras: list[dict[str, Any]] = []
        others: list[dict[str, Floats]] = []
        for point in points:
            extras.append({"payload": point.payload or {}})
            others.append({})
            if point.shard_key is not None:
                extras[-1]["shard key"] = point.shard_key
            for name, vector in by_name(point.vector).items():
                if isinstance(vector, models.SparseVector):
                    extras[-1].setdefault("sparse", {})[name] = [vector.indices, vector.values]
                elif name != self.user_vector:
                    others[-1][name] = np.asarray(vector, np.float32)
        stale = fill.stale(self.ours, points, originals, present) if check and self.ours else None
        return Batch(ids, originals, present, extras, others, stale)

    def describe(self) -> Description:
        listed = settings.listed(self.client, self.identity, self.user_vector)
        return replace(super().describe(), settings=listed, faults=self._faults(), details=self)

    def adopt(self, source: Description) -> None:
        if isinstance(own := source.details, QdrantCollection):
            settings.copy(own.client, own.identity, self.client, self.identity, self.user_vector)

    def _faults(self) -> list[str]:
        if self.ours is None:
            return []
        try:
            written = run_blocking(Context(self.api).setup(self.identity)).written
        except SpaceError as error:
            return [str(error)]
        if self.ours.name not in [each.name for each in written]:
            return [f"{self.name!r} no longer has the vector {self.ours.name}"]
        config = self.client.get_collection(self.identity).config
        found = schema.dense_vectors(config.params.vectors)[self.ours.name]
        wanted = schema.our_params(self.ours.space, self.ours.entry, self.params)
        fields = ["size", "distance"]
        # Local mode does not quantize, and floats may inherit the collection's quantization.
        if wanted.quantization_config and not self.api.is_local:
            fields.append("quantization_config")
        return [
            f"{self.ours.name} has {field} {getattr(found, field)}, not {getattr(wanted, field)}"
            for field in fields
            if not _covers(getattr(found, field), getattr(wanted, field))
        ]

    def encode(self, batch: Batch) -> Any:
        present = _present(batch)
        columns = [(self.user_vector, batch.vectors, present)] + [
            (ours.name, *ours.expected(batch.vectors, present)) for ours in self.setup.written
        ]
        rows = [(name, matrix.tolist(), held.tolist()) for name, matrix, held in columns]
        points, keys = [], []
        for row, point_id in enumerate(batch.ids):
            extras = batch.extras[row] if batch.extras else {}
            vectors = {name: values[row] for name, values, held in rows if held[row]}
            for name, vector in (batch.others[row] if batch.others else {}).items():
                vectors[name] = vector.tolist()
            for name, (indices, values) in extras.get("sparse", {}).items():
                vectors[name] = models.SparseVector(indices=indices, values=values)
            fields = {"id": point_id, "vector": vectors, "payload": extras.get("payload") or {}}
            points.append(_POINT.model_copy(update=fields))
            keys.append(extras.get("shard key"))
        return points, keys, batch.vectors[present]

    def write(self, encoded: Any) -> None:
        points, keys, originals = encoded
        keyed = {point.id: (point, key) for point, key in zip(points, keys, strict=True)}
        if self._last_read is not None:
            new = [keyed.pop(each) for each in list(keyed) if self._last_read[each] is None]
            self._upsert(new, update_mode=models.UpdateMode.INSERT_ONLY)
        with self._unchanged(list(keyed)) as ids:
            if self._sharded and ids:
                # A point that changed its shard key would otherwise be in both shards.
                self._delete([p for p in self._located(ids) if p.shard_key != keyed[p.id][1]])
            self._upsert([keyed[each] for each in ids])
        self._guard(originals)

    def _guard(self, written: Floats) -> None:
        """A first copy is tuned when it is whole."""
        if self.ours and self.ours.entry.foreseen_misses is not None:
            with self._guarding:
                run_blocking(guard.after_write(self._context, self.identity, written))

    def _upsert(self, keyed: list[tuple[Any, Any]], **options: Any) -> None:
        for key, rows in fill.by_shard_key(key for _, key in keyed).items():
            points = [keyed[row][0] for row in rows]
            self.client.upsert(self.identity, points, shard_key_selector=key, **options)

    def delete(self, ids: Sequence[Id]) -> None:
        with self._unchanged(list(ids)) as gone:
            if self._sharded and gone:
                self._delete(self._located(gone))
            elif gone:
                self.client.delete(self.identity, gone)

    @contextlib.contextmanager
    def fenced(self) -> Iterator[None]:
        """Meanwhile, a write or delete leaves out the points that changed after they were read."""
        self._last_read = {}
        try:
            yield
        finally:
            self._last_read = None

    @contextlib.contextmanager
    def _unchanged(self, ids: list[Id]) -> Iterator[list[Id]]:
        if self._last_read is None or not ids:
            yield ids
            return
        with self.connection.holding_writers(self.identity) as in_time:
            now = _contents(ids, self.client.retrieve(self.identity, ids, with_vectors=True))
            if not in_time():
                raise TimeoutError(f"{self.name!r} answers too slowly to hold its writers back")
            yield [each for each in ids if now[each] == self._last_read[each]]

    def _located(self, ids: Sequence[Id]) -> list[models.Record]:
        return list(self.client.retrieve(self.identity, list(ids), with_payload=False))

    def _delete(self, points: list[models.Record]) -> None:
        for key, rows in fill.by_shard_key(point.shard_key for point in points).items():
            ids = [points[row].id for row in rows]
            self.client.delete(self.identity, ids, shard_key_selector=key)

    def flush(self, *, index: bool = False) -> None:
        self.connection.flush(self.identity, index=index)

    def search(self, queries: Floats, k: int, candidates: int | None = None) -> list[list[Id]]:
        return self.searches.run(queries, k, candidates)

    def ask(self, query: Floats, k: int) -> None:
        request = models.QueryRequest(using=self.vector, limit=k, with_payload=True)
        asked = {"requests": [request.model_copy(update={"query": nearest(query.tolist())})]}
        run_blocking(reads.query_batch_points(self._context, self.identity, asked))

    def look_up(self, ids: Sequence[Id]) -> None:
        self.client.retrieve(self.identity, list(ids))


class _OriginalGraph(Spare):
    what = "the graph of the original vector"
    given_up = "A client without the wrapper will compare each query with every vector."

    def __init__(self, collection: QdrantCollection) -> None:
        self._connection, self._name = collection.connection, collection.identity

    def drop(self) -> None:
        run_blocking(recovery.drop_original_graph(Context(self._connection.api), self._name))
        self._connection.flush(self._name, index=True)


class InPlaceView(QdrantCollection):
    """A view of a collection that is migrated in place. It writes only one vector of ours."""

    ours: AddedVector

    def __init__(self, source: QdrantCollection, fingerprint: str) -> None:
        super().__init__(source.connection, source.name, source.identity, source.user_vector)
        self._use(next(o for o in self.setup.written if o.entry.fingerprint == fingerprint))

    def encode(self, batch: Batch) -> Any:
        keys = [extras.get("shard key") for extras in batch.extras or [{}] * len(batch)]
        encoded, wanted = self.ours.expected(batch.vectors, _present(batch))
        return batch.ids, keys, encoded, wanted, batch.vectors[wanted]

    def write(self, encoded: Any) -> None:
        run_blocking(fill.put(self.api, self.identity, self.ours, *encoded[:-1]))
        self._guard(encoded[-1])

    def flush(self, *, index: bool = False) -> None:
        if index:
            run_blocking(added_vector.regrow_graph(self.api, self.identity, self.ours))
        super().flush(index=index)
        record = self.searches.record()
        # Replies that would change, or an older Space that serves, wait for the cut-over.
        if index and record.active is None and self.ours.entry.scores == "original":
            self.searches.save(record.changed(active=self.searches.entry(), next=None))


def _rounding(params: models.VectorParams) -> tuple[float, float]:
    """The `tolerance` and `noise` of a vector that is read and then written again."""
    datatype = schema.datatype(params)
    if datatype.startswith("turbo"):
        return 2e-6, 1e-6
    if params.distance != models.Distance.COSINE:
        return 0.0, 0.0
    # Every write is normalised again, which can move float16 by one step.
    return (1e-3, 6e-8) if datatype == "float16" else (2e-6, 0.0)


def _contents(ids: Sequence[Id], points: list[Any]) -> dict[Id, Any]:
    """What each point's owner wrote, or None if there is no such point."""
    found = {point.id: (point.payload, by_name(point.vector), point.shard_key) for point in points}
    return dict.fromkeys(ids) | found


def _present(batch: Batch) -> Any:
    return np.ones(len(batch), dtype=bool) if batch.present is None else batch.present


def _covers(found: Any, wanted: Any) -> bool:
    """Whether `found` has what `wanted` sets, other than where it is kept. Defaults go unsaid."""
    if not hasattr(wanted, "model_fields_set"):
        return bool(found == wanted)
    fields = wanted.model_fields_set - {"always_ram"}
    return type(found) is type(wanted) and all(
        _covers(getattr(found, each) or _UNSAID.get(each), getattr(wanted, each)) for each in fields
    )


_UNSAID = {"encoding": models.BinaryQuantizationEncoding.ONE_BIT}
