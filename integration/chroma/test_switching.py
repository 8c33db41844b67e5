"""What a wrapped client was told is written is in the live collection, whatever a switch does."""

import chromadb
import numpy as np
import pytest

from integration.chroma import support
from integration.chroma.support import names
from meanbit import migrate as steps
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.migration.collection import ChromaCollection
from meanbit.adapters.chroma.stored import fence, looks
from meanbit.adapters.contract import Batch
from meanbit.adapters.registry import open_store
from meanbit.core.errors import CheckFailed

NEVER = float("inf")


def migrated(client, rows, scores="original"):
    docs = client.create_collection("docs", metadata={"hnsw:space": "cosine"})
    docs.add(names(60), rows[:60], [{"n": n} for n in range(60)], ["first"] * 60)
    steps.migrate(client, "docs", scores=scores, to="docs-v2")
    return docs


def in_the_middle(monkeypatch, owner, method, act, when=lambda *_, **__: True):
    """Run `act` once, just before a call of this method."""
    original = getattr(owner, method)

    def hooked(*arguments, **named):
        if when(*arguments, **named):
            monkeypatch.setattr(owner, method, original)
            act()
        return original(*arguments, **named)

    monkeypatch.setattr(owner, method, hooked)


@pytest.fixture
def as_other_processes(monkeypatch):
    """Clients learn of a change only by looking, and look more often to save time."""
    monkeypatch.setattr(looks, "_changes", iter(lambda: looks._latest_change, None))
    monkeypatch.setattr(looks, "TRUST_SECONDS", 0.3)


async def test_clients_of_a_server_have_followed_when_a_switch_returns(
    connect, rows, as_other_processes, monkeypatch
):
    admin = connect()
    migrated(admin, rows)
    place = {"host": support.HOST, "port": support.server_port(), "database": admin.database}
    waiting = await chromadb.AsyncHttpClient(**place, settings=support.settings())
    waiting = await wrap(waiting, refresh=NEVER).get_collection("docs")
    blocking, reader = (wrap(connect(), refresh=NEVER).get_collection("docs") for _ in range(2))

    def look():
        blocking.count(), reader.count()

    for row, step in ((100, steps.cutover), (102, steps.rollback)):
        in_the_middle(monkeypatch, Api, "call", look, lambda _, call, **__: call == "_modify")
        assert step(admin, "docs").ok
        blocking.add([str(row)], rows[row])
        await waiting.add([str(row + 1)], rows[row + 1])
        live = wrap(connect()).get_collection("docs")
        for handle in (reader, live):
            found = handle.query(rows[row : row + 2], n_results=1)["ids"]
            assert found == [[str(row)], [str(row + 1)]]


def test_embedded_handles_follow_at_once(plain, rows):
    old = migrated(plain, rows)
    app = wrap(plain, refresh=NEVER).get_collection("docs")
    steps.cutover(plain, "docs")
    app.add(["a"], rows[100])
    wrap(old).add(["b"], rows[101])
    assert (old.count(), plain.get_collection("docs").count()) == (60, 62)
    steps.rollback(plain, "docs")
    app.delete(["a"])
    assert (old.count(), plain.get_collection("docs-v2").count()) == (61, 62)


def test_a_write_that_a_whole_switch_overtakes_is_made_again(plain, rows, monkeypatch):
    migrated(plain, rows)
    app = wrap(plain).get_collection("docs")
    in_the_middle(monkeypatch, plain._server, "_add", lambda: steps.cutover(plain, "docs"))
    app.add(["a"], rows[100])
    in_the_middle(monkeypatch, plain._server, "_delete", lambda: steps.rollback(plain, "docs"))
    assert app.delete(where={"n": {"$lt": 10}}, limit=3) == {"deleted": 3}
    assert plain.get_collection("docs").get()["ids"] == [*names(57, 3), "a"]
    assert app.delete(where={"n": -1}, limit=3) == {"deleted": 0}


@pytest.mark.parametrize(("scores", "back"), [("original", False), ("centred", True)])
def test_a_merge_keeps_what_a_client_writes_after_its_last_read(
    plain, rows, monkeypatch, scores, back
):
    migrated(plain, rows, scores)
    step = steps.rollback if back else steps.cutover
    steps.cutover(plain, "docs")
    step(plain, "docs")
    (retired,) = (each for each in wrap(plain).list_collections() if each.name != "docs")
    retired.upsert(["1", "2", "3", "new"], rows[100:104], documents=["late"] * 4)
    retired.delete(["4"])
    app = wrap(plain, refresh=NEVER).get_collection("docs")

    def write():
        app.upsert(["1", "4", "new"], rows[200:203], documents=["newer"] * 3)
        app.delete(where={"n": 2})

    in_the_middle(monkeypatch, ChromaCollection, "write", write)
    step(plain, "docs")
    live = app.get(["1", "2", "3", "4", "new"], include=["documents", "embeddings"])
    assert live["documents"] == ["newer", "late", "newer", "newer"]
    np.testing.assert_allclose(live["embeddings"], rows[[200, 102, 201, 202]], atol=1e-6)
    assert step(plain, "docs").conflicts.count == 4


def test_a_write_that_lands_inside_the_merges_own_is_made_again(connect, rows, as_other_processes):
    app = wrap(connect()).create_collection("docs")
    app.add(["a"], rows[0])
    api, opened = app._client.api.engine, open_store(connect(), write=True).open("docs")
    update = api._update

    def slow(**arguments):
        del api._update
        with opened.fenced():
            update(**arguments)
            opened.write(opened.encode(Batch(["a"], rows[1:2])))

    api._update = slow
    app.update(["a"], rows[2])
    np.testing.assert_array_equal(opened.read(["a"]).vectors, rows[2:3])


def test_writes_take_no_further_requests_within_a_second(plain, rows, monkeypatch):
    monkeypatch.setattr(looks, "TRUST_SECONDS", NEVER)
    app, calls, call = wrap(plain, refresh=NEVER).create_collection("docs"), [], Api.call

    def counted(api, method, **arguments):
        calls.append(method)
        return call(api, method, **arguments)

    monkeypatch.setattr(Api, "call", counted)
    for row in range(3):
        app.add([str(row)], rows[row])
    assert calls == ["get_collection", "_add", "_add", "_add"]


def test_writers_lower_a_fence_that_was_abandoned(plain, rows, monkeypatch):
    app = wrap(plain).create_collection("docs")
    app.add(["a"], rows[0])
    opened = open_store(plain, write=True).open("docs")
    monkeypatch.setattr(fence, "ABANDONED_SECONDS", 0)
    with opened.fenced():
        app.update(["a"], rows[1])
        assert not fence.Fence.is_up(run_blocking(fence.Fence(opened.api, app.id).mark()))
        with pytest.raises(CheckFailed, match="stalled"):
            opened.delete(["a"])
    assert app.count() == 1
