"""Chroma behind the store contract: folders, old formats, addresses and renames."""

import base64
import socket

import numpy as np
import pytest

import meanbit
from integration.chroma import support
from integration.chroma.conftest import LAYOUTS
from integration.chroma.support import OLD_VECTORS, checksums, embedded, names
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.stored import renames
from meanbit.adapters.contract import Batch, Layout, Move
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.sketch import close_rows
from meanbit.core.errors import InputError


@pytest.mark.parametrize("write", [False, True])
def test_an_old_store_is_read_rightly_and_never_changed(old_store, write):
    before = checksums(old_store)
    with open_store(f"chroma:{old_store}", write=write) as store:
        for name, metric in {"docs": "cosine", "unsynced": "dot"}.items():
            source = store.open(name)
            batch, _ = source.scan(None, 1000)
            assert (source.metric, len(batch)) == (metric, 119)
            np.testing.assert_allclose(batch.vectors, np.delete(OLD_VECTORS, 7, 0), atol=1e-6)
            assert batch.extras[7] == {"payload": {"n": 8}, "document": "text 8"}
        assert store.open("docs").schema().graph["max_neighbors"] == 8
        assert [
            check.ok for check in store.assess(source.describe(), None, in_place=False).checks
        ] == [False]
        for change in (
            lambda: run_blocking(store.notes.of("new").write({"a": "b"})),
            lambda: source.delete(["1"]),
        ):
            with pytest.raises(InputError, match="to=chroma:NEW_FOLDER"):
                change()
    assert checksums(old_store) == before


@pytest.mark.parametrize("distance", ["cosine", "ip", "l2"])
def test_the_metric_is_found_after_its_key_is_erased(plain, rows, distance):
    docs = plain.create_collection("docs", metadata={"hnsw:space": distance})
    docs.add(names(20), np.vstack([np.zeros(32), rows[:19]]))
    docs.modify(metadata={"owner": "me"})
    metric = {"ip": "dot", "l2": "euclid"}.get(distance, distance)
    assert open_store(plain).open("docs").metric == metric


def test_a_mistyped_path_is_an_error_and_makes_nothing(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "chroma.sqlite3").write_text("not a database" * 100)
    for write in (False, True):
        for path in (tmp_path / "typo", tmp_path, ""):
            with pytest.raises(InputError, match="no Chroma store"):
                open_store(f"chroma:{path}", write=write)
        with (
            pytest.raises(InputError, match="cannot open"),
            open_store(f"chroma:{tmp_path}/broken", write=write) as store,
        ):
            store.open(None)
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]


def test_a_folder_open_in_another_process_is_read_but_not_written(tmp_path, rows):
    with embedded(tmp_path) as client:
        client.create_collection("docs").add(names(30), rows[:30])
    with support.serving(tmp_path), open_store(f"chroma:{tmp_path}", write=True) as store:
        assert len(store.open(None).read(names(30))) == 30
        with pytest.raises(InputError, match=r"process \d+ has"):
            run_blocking(store.notes.of("new").write({"a": "b"}))


def test_a_url_password_is_sent_but_never_shown(connect, monkeypatch):
    monkeypatch.setenv("CHROMA_API_KEY", "cloud-key")
    address = support.url(connect().database)
    with open_store(address.replace("//", "//me:hunter2@")) as store:
        headers = store.access.api.engine._session.headers
        assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter2').decode()}"
        assert store.address == address and "cloud-key" not in headers.values()
    with socket.socket() as unused:
        unused.bind((support.HOST, 0))
        place = f"{support.HOST}:{unused.getsockname()[1]}"
        for bad in (
            "http://me:hunter2@{}",
            "ftp://me:hunter2@{}",
            "http://me:1/hunter2@{}",
            "me:hunter2@{}",
            "http://{}?key=hunter2",
        ):
            with pytest.raises(InputError) as caught:
                open_store(f"chroma:{bad.format(place)}")
            assert "hunter2" not in str(caught.value) and caught.value.__cause__ is None


@pytest.fixture
def copied(plain, space, rows):
    """A store, a source and its empty target."""
    plain.create_collection("docs", metadata={"hnsw:space": "cosine"}).add(names(40), rows[:40])
    store = open_store(plain, write=True)
    source = store.open("docs")
    return store, source, store.create("docs-v2", source.describe(), Layout(space.scores), space)


def test_a_write_replaces_a_record_whole(copied, rows):
    full = {"payload": {"a": 1, "b": ["x"]}, "document": "text", "uri": "file:a"}
    for collection in copied[1:]:
        for extras in ([full] * 3, [{}, full | {"payload": {"c": 2.5}}, {"uri": "file:b"}]):
            collection.write(collection.encode(Batch(["a", "b", "c"], rows[:3], extras=extras)))
            batch = collection.read(["a", "b", "c"], check=True)
            assert dict(zip(batch.ids, batch.extras, strict=True)) == dict(
                zip("abc", extras, strict=True)
            )
            assert batch.stale is None or not batch.stale.any()


def test_floats_are_copied_to_the_last_digit(plain, copied, rows):
    _, source, target = copied
    random = np.random.default_rng(0)
    values = (random.random((600, 3)) * 10.0 ** random.integers(-12, 14, (600, 3))).tolist()
    plain.get_collection("docs").upsert(names(600), rows, [{"x": v[0], "y": v[1:]} for v in values])
    batch = source.read(names(600))
    target.write(target.encode(batch))
    assert target.read(names(600)).extras == batch.extras


@pytest.mark.parametrize("distance", ["cosine", "ip", "l2"])
def test_vectors_come_back_within_the_stated_rounding(plain, rows, distance):
    vectors = rows[:200] * np.logspace(-6, 4, 32, dtype=np.float32)
    vectors[::3, 5], vectors[:100, -1] = 0, 1e-3
    vectors *= np.logspace(-8, 8, 200, dtype=np.float32)[:, None]
    plain.create_collection("docs", metadata={"hnsw:space": distance}).add(names(200), vectors)
    store = open_store(plain, write=True)
    source = store.open("docs")
    views = [source]
    for name, settings in LAYOUTS.items():
        space = meanbit.fit(rows, metric=source.metric, **settings)
        views.append(store.create(name, source.describe(), Layout(space.scores), space))
        views[-1].write(views[-1].encode(Batch(names(200), vectors)))
    for each in views:
        back = each.read(names(200)).vectors
        assert close_rows(vectors, back, *each.rounding[:2]).all()
        assert each.rounding.tolerance == 0 or (back != vectors).any()
        assert not close_rows(vectors * (1 + 1e-4), back, *each.rounding[:2]).any()


def test_a_walk_gives_each_id_once_at_any_limit(copied, monkeypatch):
    monkeypatch.setattr("meanbit.adapters.chroma.migration.collection._WINDOW", 10)
    for limit in (3, 10, 64):
        seen, cursor = copied[1].list_ids(None, limit)
        while cursor is not None:
            ids, cursor = copied[1].list_ids(cursor, limit)
            seen = seen + ids
        assert seen == names(40)


def test_a_switch_survives_its_gap_and_open_handles_follow(plain, copied, space, rows, monkeypatch):
    store, source, target = copied
    move = Move("docs", source.identity, "docs-v2", target.identity, False, False, None, "")
    handle, rename = wrap(plain, refresh=0).get_collection("docs"), renames._rename

    async def dying(api, identity, name):
        if name == "docs":
            raise TimeoutError
        await rename(api, identity, name)

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(renames, "_rename", dying)
        store.switch(move)
    assert handle.count() == 40
    in_the_gap = wrap(plain, refresh=0).get_or_create_collection("docs")
    in_the_gap.add(["stray"], rows[41])
    for _ in range(2):
        store.switch(move)
    assert [stray.list_ids(None, 9)[0] for stray in store.renames.set_aside(move)] == [["stray"]]
    handle.add(["a"], rows[42])
    in_the_gap.add(["b"], rows[43])
    assert (handle.space, handle.name, target.count()) == (space, "docs", 2)
    for _ in range(2):
        store.switch_back(move)
    assert (handle.count(), handle.space, store.open("docs-v2").count()) == (40, None, 2)


def test_a_handle_stays_with_a_collection_that_its_owner_renamed(plain, rows):
    handle = wrap(plain, refresh=0).create_collection("docs")
    plain.get_collection("docs").modify(name="archive")
    plain.create_collection("docs")
    handle.add(["a"], rows[0])
    assert plain.get_collection("archive").count() == 1
