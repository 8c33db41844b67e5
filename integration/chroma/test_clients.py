"""Several clients of one server: the change log, crashes, and streams."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meanbit
from integration.chroma.conftest import LAYOUTS
from integration.chroma.support import assert_exact, names
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.api import Api, RawCollection
from meanbit.adapters.chroma.layouts.compact.in_records import change_log, follower
from meanbit.adapters.chroma.layouts.compact.in_records import layout as in_records
from meanbit.adapters.chroma.stored import notes
from meanbit.adapters.registry import open_store


@pytest.fixture
def pair(connect, spaces, rows):
    """A writer, and a reader that has loaded the codes and looks for news on every call."""
    writer = wrap(connect()).create_collection("docs", space=spaces["compact"])
    writer.add(names(400), rows[:400])
    reader = wrap(connect(), refresh=0).get_collection("docs")
    # So few candidates that a stale code would lose the hit.
    open_store(connect()).open("docs").tuning.set_candidates(30, 1)
    reader.warm()
    return writer, reader


def nearest(collection, vectors):
    return [hits[0] for hits in collection.query(vectors, n_results=1)["ids"]]


def fail(monkeypatch, method, *, after):
    """Make one call to a user's collection fail, before or after Chroma has applied it."""
    call = RawCollection.call

    async def failing(raw, name, **arguments):
        if name != method or not arguments["ids"][0].isdigit():
            return await call(raw, name, **arguments)
        monkeypatch.setattr(RawCollection, "call", call)
        if after:
            await call(raw, name, **arguments)
        raise TimeoutError

    monkeypatch.setattr(RawCollection, "call", failing)


def test_anothers_writes_show_within_the_refresh_time(connect, pair, rows):
    writer, _ = pair
    reader = wrap(connect(), refresh=0.2).get_collection("docs")
    reader.warm()
    writer.add(["new"], rows[400])
    assert nearest(writer, rows[400]) == ["new"]
    time.sleep(0.2)
    assert nearest(reader, rows[400]) == ["new"]


@pytest.mark.parametrize("page", [2000, 5])
def test_random_writes_from_both_sides_agree(pair, rows, monkeypatch, page):
    monkeypatch.setattr(change_log, "LEASE_WRITES", 4)
    monkeypatch.setattr(follower, "MOST_A_PAGE", page)
    random, held = np.random.default_rng(0), dict(zip(names(400), range(400), strict=True))
    for _ in range(30):
        actor = pair[random.integers(2)]
        ids = [str(n) for n in random.choice(range(385, 415), 9, replace=False)]
        free = random.choice(sorted(set(range(600)) - set(held.values())), 9, replace=False)
        method = random.choice(["add", "upsert", "update", "delete"])
        getattr(actor, method)(ids, *([] if method == "delete" else [rows[free]]))
        for name, row in zip(ids, free, strict=True):
            if method == "delete":
                held.pop(name, None)
            elif method == "upsert" or (name in held) == (method == "update"):
                held[name] = row
        if random.integers(2):
            changed = [name for name in held if int(name) >= 385]
            assert nearest(pair[1], rows[[held[name] for name in changed]]) == changed


def test_a_search_sees_past_a_mass_delete_by_an_unwrapped_client(connect, pair, rows, queries):
    connect().get_collection("docs").delete(names(388))
    reader = pair[1]
    assert_exact(reader.query(queries), reader.space, queries, rows[388:400], 10, names(12, 388))
    reader.delete(names(12, 388))
    assert reader.query(queries[:2])["ids"] == [[], []]


@pytest.mark.parametrize("after", [True, False])
def test_a_failure_between_chromas_write_and_ours_loses_nothing(pair, rows, monkeypatch, after):
    writer, reader = pair
    writer.warm()
    fail(monkeypatch, "_upsert", after=after)
    with pytest.raises(TimeoutError):
        writer.upsert(["5", "500"], rows[[501, 500]])
    wanted = rows[[501, 500]] if after else rows[[5]]
    assert nearest(writer, wanted) == nearest(reader, wanted) == ["5", "500"][: len(wanted)]
    writer.add(["502"], rows[502])
    assert nearest(writer, rows[502]) == nearest(reader, rows[502]) == ["502"]


def test_the_change_log_stays_small_and_a_reader_left_behind_reloads(
    connect, pair, rows, monkeypatch
):
    writer, reader = pair
    for name, value in {"LEASE_ROWS": 1, "OLD_SECONDS": -1, "KEPT_ENTRIES": 3}.items():
        monkeypatch.setattr(change_log, name, value)
    for row in range(400, 410):
        writer.add([str(row)], rows[row])
    companion = connect().get_collection(f"meanbit-space-{writer.id.hex}")
    assert len(companion.get(where={"kind": "lease"})["ids"]) == 3
    assert nearest(reader, rows[400:410]) == names(10, 400)


def test_a_write_that_outlasts_its_lease_calls_readers_back(pair, rows, monkeypatch):
    writer, reader = pair
    call, later = RawCollection.call, time.time_ns() + 5 * 10**9

    async def slow(raw, name, **arguments):
        if name == "_add" and arguments["ids"] == ["late"]:
            monkeypatch.setattr(change_log.Lease, "age", lambda _: 1000)
            monkeypatch.setattr(raw.api.engine, "heartbeat", lambda: later)
            reader.warm()
        return await call(raw, name, **arguments)

    monkeypatch.setattr(RawCollection, "call", slow)
    writer.add(["late"], rows[400])
    assert nearest(reader, rows[400]) == ["late"]


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_the_clients_clocks_do_not_matter(connect, pair, rows, monkeypatch, skew):
    writer, reader = wrap(connect()).get_collection("docs"), pair[1]
    for row in range(400, 403):
        with monkeypatch.context() as patch:
            patch.setattr(change_log, "monotonic", lambda: time.monotonic() + skew)
            writer.add([str(row)], rows[row])
        assert nearest(reader, rows[row]) == [str(row)]


def test_a_forked_worker_takes_a_lease_of_its_own(connect, pair, rows, monkeypatch):
    writer, reader = pair
    monkeypatch.setattr(change_log, "getpid", lambda: -1)
    writer.add(["400"], rows[400])
    records = connect().get_collection("docs").get(["0", "400"])["metadatas"]
    assert len({record["~mbt"][:12] for record in records}) == 2
    assert nearest(reader, rows[400]) == ["400"]


@pytest.mark.parametrize("harmed", [False, True])
def test_opening_reads_only_what_changed_since_tuning(connect, spaces, rows, monkeypatch, harmed):
    monkeypatch.setattr(change_log, "LEASE_ROWS", 100)
    monkeypatch.setattr(in_records, "SAVED_FROM_ROWS", 0)
    monkeypatch.setattr(notes.HiddenTexts, "max_text", 1000)
    writer, now = (
        wrap(connect()).create_collection("docs", space=spaces["compact"]),
        rows[:400].copy(),
    )
    for start in range(0, 400, 100):
        writer.add(names(100, start), rows[start : start + 100])
    for _ in range(2):
        open_store(connect()).open("docs").tuning.set_candidates(30, 1)
    now[[3, 399]] = rows[[500, 501]]
    writer.upsert(["3", "399", "400"], rows[[500, 501, 400]])
    connect().get_collection("docs").delete(["0"])
    companion = connect().get_collection(f"meanbit-space-{writer.id.hex}")
    pieces = companion.get(where={"kind": "codes"})["ids"]
    assert len({key.split(":")[1] for key in pieces}) == 1
    if harmed:
        companion.update(pieces[2:3], metadatas=[{"0": "A" * 1000}])
    read, put = set(), follower.Follower._put

    def noted(self, replica, reply):
        read.update(reply["ids"])
        return put(self, replica, reply)

    monkeypatch.setattr(follower.Follower, "_put", noted)
    reader = wrap(connect()).get_collection("docs")
    assert nearest(reader, np.vstack([now[1:], rows[400]])) == names(400, 1)
    assert read == set(names(400, 1) if harmed else ["3", *names(101, 300)])


def test_threads_search_while_others_write(plain, spaces, rows):
    docs = wrap(plain, refresh=0).create_collection("docs", space=spaces["compact"])
    docs.add(names(300), rows[:300])

    def work(start):
        for row in range(start, start + 8):
            docs.upsert([str(row), "0"], rows[[row, 0]])
            assert nearest(docs, rows[[row, 0]]) == [str(row), "0"]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [300, 400, 500]))


def test_a_listing_misses_nothing_under_deletes(plain, rows, monkeypatch):
    bare = plain.create_collection("docs")
    bare.add(names(100), rows[:100])
    api = Api.of(plain)
    api.cloud, api.read_limit = True, 10
    get, doomed = RawCollection.get, iter(range(0, 30, 3))

    async def deleting(raw, **arguments):
        reply = await get(raw, **arguments)
        if (start := next(doomed, None)) is not None:
            bare.delete(names(3, start))
        return reply

    monkeypatch.setattr(RawCollection, "get", deleting)
    found = run_blocking(RawCollection(api, bare.id).ids())
    assert len(found) == len(set(found)) and set(names(70, 30)) <= set(found)


def pending(layout, **settings):
    return meanbit.PendingSpace(32, **LAYOUTS[layout], min_rows=100, max_rows=200, **settings)


GRAPH = {"hnsw": {"ef_search": 600}}


def assert_holds(collection, rows, queries):
    assert_exact(collection.query(queries), collection.space, queries, rows, 10)
    reply = collection.get(names(len(rows)), include=["embeddings", "metadatas"])
    np.testing.assert_allclose(reply["embeddings"], rows[list(map(int, reply["ids"]))], atol=1e-6)
    assert reply["metadatas"] == [None] * len(rows)


@pytest.mark.parametrize("metric", ["cosine", "euclid"])
def test_a_stream_is_searchable_before_and_after_it_freezes(connect, layout, metric, rows, queries):
    plan = pending(layout, metric=metric)
    docs = wrap(connect()).create_collection("docs", None, GRAPH, {"hnsw:M": 16}, space=plan)
    assert docs.query(queries[0])["ids"] == [[]]
    docs.add(names(60), rows[:60])
    other = wrap(connect()).get_or_create_collection("docs", space=plan)
    reply = other.query(rows[:3], n_results=1, include=["distances", "embeddings"])
    assert other.space is None and reply["ids"] == [["0"], ["1"], ["2"]]
    np.testing.assert_allclose(reply["distances"], 0, atol=1e-5)
    np.testing.assert_array_equal(np.vstack(reply["embeddings"]), rows[:3])

    docs.add(names(240, 60), rows[60:300])
    other.add(names(50, 300), rows[300:350])
    assert docs.space is not None and other.space == docs.space
    for handle in (other, wrap(connect()).get_or_create_collection("docs", space=plan)):
        assert_holds(handle, rows[:350], queries)
    stored = connect().get_collection("docs").metadata
    assert (stored["meanbit:space"], stored["hnsw:M"]) == (docs.space.fingerprint, 16)


def test_racing_writers_freeze_into_one_space(connect, layout, rows, queries):
    wrap(connect()).create_collection("docs", configuration=GRAPH, space=pending(layout))
    writers = [wrap(connect(), refresh=0).get_collection("docs") for _ in range(3)]

    def write(number):
        for start in range(number * 25, 600, 75):
            writers[number].add(names(25, start), rows[start : start + 25])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    for writer in writers:
        assert_holds(writer, rows, queries)
    assert len({writer.space for writer in writers}) == 1


def test_a_freeze_that_died_is_finished_by_the_next_client(connect, rows, queries, monkeypatch):
    docs = wrap(connect()).create_collection("docs", configuration=GRAPH, space=pending("centred"))
    docs.add(names(90), rows[:90])
    monkeypatch.setattr(docs._client.state.api, "read_limit", 40)
    fail(monkeypatch, "_update", after=True)
    with pytest.raises(TimeoutError):
        docs.freeze()
    run_blocking(docs._client.state.companion.write({"lock": "a dead process"}))
    monkeypatch.setattr(notes, "LOCK_SECONDS", 0.3)
    assert_holds(wrap(connect()).get_collection("docs"), rows[:90], queries)
