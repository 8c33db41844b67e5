"""What a wrapped client writes during and just after a switch stays in the live collection."""

import threading
import time

import numpy as np
import pytest
from qdrant_client import models as m

from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, aliased, points
from meanbit.adapters.qdrant import wrap
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.adapters.qdrant.stored import fence
from meanbit.migrate import cutover, migrate, rollback
from meanbit.migrate.records.transfer import Writer

WRITES = {
    "upsert": lambda app, name, point: app.upsert(name, [point]),
    "upload": lambda app, name, point: app.upload_collection(
        name, np.array([point.vector]), [point.payload], [point.id]
    ),
    "payload": lambda app, name, point: app.set_payload(name, point.payload, [point.id]),
    "delete": lambda app, name, point: app.delete(name, [point.id]),
}


def by(writer, vector, row):
    return m.PointStruct(id=row, vector=vector.tolist(), payload={"by": writer})


@pytest.mark.parametrize(("scores", "in_place"), [("original", False), ("centred", True)])
def test_writers_that_resume_after_a_switch_lose_nothing(engine, cone, scores, in_place):
    vectors = cone(130, DIM)
    _, alias = aliased(engine, vectors[:100])
    app = wrap(engine.client, refresh=1e9)
    app.upsert(alias, points(vectors[:1]))
    to = {} if in_place else {"to": engine.name()}
    migrate(engine.client, alias, scores=scores, in_place=in_place, **to)
    for switch, first in (cutover, 100), (rollback, 115):
        assert switch(engine.client, alias, **to).ok
        app.upload_points(alias, points(vectors)[first : first + 5])
        for point in points(vectors)[first + 5 : first + 15]:
            app.upsert(alias, [point])
        reader, rows = wrap(engine.client), list(range(100, first + 15))
        assert [reader.query_points(alias, vectors[row]).points[0].id for row in rows] == rows


@pytest.mark.parametrize("back", [False, True])
def test_a_merge_leaves_what_was_written_after_its_last_read(engine, cone, back, monkeypatch):
    vectors, raw, target = cone(100, DIM), engine.client, engine.name()
    source, alias = aliased(engine, vectors)
    migrate(raw, alias, scores="original", to=target)
    app, carry = wrap(raw), Writer.carry
    for switch in (cutover, rollback)[: 1 + back]:
        switch(raw, alias)
    idle = target if back else source
    app.upsert(idle, [by("late", vectors[50], row) for row in (1, 2, 3, 200, 201)])
    app.delete(idle, [4, 5])

    def overtaken(*arguments):
        app.upsert(alias, [by("app", vectors[60], row) for row in (1, 4, 200)])
        app.delete(alias, [2])
        return carry(*arguments)

    monkeypatch.setattr(Writer, "carry", overtaken)
    switch(raw, alias)
    held = {
        point.id: point.payload["by"] for point in app.retrieve(alias, [1, 2, 3, 4, 5, 200, 201])
    }
    assert held == {1: "app", 3: "late", 4: "app", 200: "app", 201: "late"}
    assert app.get_collection(alias).config.metadata is None


@pytest.mark.parametrize(("kind", "upgraded"), [("upsert", True), *((e, False) for e in WRITES)])
def test_a_write_just_before_a_merges_own_takes_effect_after_it(
    real_engine, cone, fit, kind, upgraded, monkeypatch
):
    vectors, raw, name = cone(20, DIM), real_engine.client, real_engine.name()
    app = wrap(raw, refresh=1e9)
    app.create_collection(name, params(DIM), space=fit() if upgraded else None)
    app.upsert(name, points(vectors))
    writer = threading.Thread(target=WRITES[kind], args=(app, name, by("app", vectors[9], 1)))
    collection = store_of(raw).open(name)
    upsert = collection._upsert

    def overtaken(keyed, **options):
        if keyed:
            writer.start()
            writer.join(0.1)
        upsert(keyed, **options)

    monkeypatch.setattr(collection, "_upsert", overtaken)
    with collection.fenced():
        collection.write(collection.encode(collection.read([1])))
    writer.join()
    held = [point.payload.get("by") for point in app.retrieve(name, [1])]
    assert held == ([] if kind == "delete" else ["app"])


@pytest.mark.parametrize("skew", [-300, 300])
def test_the_fence_of_a_killed_merge_holds_a_writer_once(engine, cone, skew, monkeypatch):
    monkeypatch.setattr(fence, "HOLD_SECONDS", 0.2)
    _, alias = aliased(engine, cone(5, DIM))
    mark = {"token": "t", "state": "up", "posted": int(time.time()) + skew}
    engine.client.update_collection(alias, metadata={fence.KEY: mark})
    app, began = wrap(engine.client), time.monotonic()
    app.delete(alias, [0])
    assert time.monotonic() - began >= 0.2
    monkeypatch.setattr(app._context.api, "pause", None)
    app.delete(alias, [1])
    assert engine.client.count(alias).count == 3


@pytest.mark.parametrize("upgraded", [False, True])
def test_with_no_merge_near_a_write_is_one_request(
    relay, relayed, fit, cone, upgraded, monkeypatch
):
    monkeypatch.setattr(fence, "LEASE_SECONDS", 0)
    monkeypatch.setattr(fence, "QUIET_LEASE_SECONDS", 1e9)
    client, name = wrap(relayed.client, refresh=1e9), relayed.name()
    client.create_collection(name, params(DIM), space=fit() if upgraded else None)
    client.upsert(name, points(cone(5, DIM)))
    relay.requests.clear()
    client.upsert(name, points(cone(5, DIM)))
    client.delete(name, [0])
    assert len(relay.requests) == 2
