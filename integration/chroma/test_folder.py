"""A compact collection whose vectors are in the store's folder."""

import random
import shlex
import shutil

import chromadb
import numpy as np
import pytest

import meanbit
from integration.chroma import crashes, support
from integration.chroma.crashes import Change, checked_contents
from integration.chroma.support import assert_exact, embedded, names
from meanbit import migrate as steps
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.layouts.compact.in_folder import files, keeper
from meanbit.adapters.registry import open_store
from meanbit.cli import main
from meanbit.core.index.upkeep import Upkeep

ROOT = "meanbit-vectors"


def filled(client, spaces, rows, name="docs"):
    docs = client.create_collection(name, space=spaces["compact"])
    docs.add(names(len(rows)), rows, [{"n": n} for n in range(len(rows))])
    return docs


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_unwrapped_updates_and_deletes_harm_no_vector(plain, spaces, rows, queries):
    docs, bare = filled(wrap(plain), spaces, rows), plain.get_collection("docs")
    bare.update(names(3), metadatas=[bare.get("9")["metadatas"][0], {"n": None}, {"~mb0": "x"}])
    stored = bare.get(["3"], include=["embeddings"])["embeddings"]
    bare.delete(["3", "4", "5"])
    assert docs.query(rows[3:6], n_results=1)["ids"] != [["3"], ["4"], ["5"]]
    bare.add(["3"], stored)
    docs.add(["4"], queries[0])
    docs.update(["5"], queries[1])
    reply = docs.get(names(7), include=["embeddings"])
    now = np.vstack([rows[[0, 1, 2, 6, 3]], queries[:1]])
    assert reply["ids"] == ["0", "1", "2", "6", "3", "4"]
    np.testing.assert_array_equal(reply["embeddings"], now)
    assert docs.query(now, n_results=1)["ids"] == [[name] for name in reply["ids"]]
    bare.delete(names(588))
    assert_exact(docs.query(queries), docs.space, queries, rows[588:], 10, names(12, 588))
    bare.delete(names(12, 588))
    assert docs.query(queries[:2])["ids"] == [[], []]


def test_no_record_is_given_anothers_vector(plain, spaces, rows, caplog):
    docs, bare = filled(wrap(plain), spaces, rows), plain.get_collection("docs")
    bare.upsert(["1", "copy"], bare.get(["2", "3"], include=["embeddings"])["embeddings"])
    assert "1" not in docs.query(rows[1])["ids"][0] and "record '1'" in caplog.text
    with pytest.raises(meanbit.SpaceError, match="records '1', 'copy'"):
        docs.get(include=["embeddings"])
    docs.upsert(["1", "copy"], -rows[:2])
    assert docs.query(-rows[:2], n_results=1)["ids"] == [["1"], ["copy"]]


def test_files_that_are_older_than_the_records_are_noticed(tmp_path, spaces, rows, caplog):
    with wrap(embedded(tmp_path / "db")) as client:
        docs = filled(client, spaces, rows[:50])
        shutil.copytree(tmp_path / "db" / ROOT, tmp_path / "older")
        docs.upsert(["0", "new"], rows[50:52])
    shutil.rmtree(tmp_path / "db" / ROOT)
    with wrap(embedded(tmp_path / "db")) as client:
        with pytest.raises(meanbit.SpaceError, match=r"whole folder.*meanbit migrate"):
            client.get_or_create_collection("docs", space=spaces["compact"])
        shutil.move(tmp_path / "older", tmp_path / "db" / ROOT)
        assert "0" not in client.get_collection("docs").query(rows[0])["ids"][0]
    assert "'new'" in caplog.text and "'0'" in caplog.text


def test_a_log_with_a_hole_is_an_error_and_is_left_as_it_is(tmp_path, spaces, rows):
    with wrap(embedded(tmp_path)) as client:
        filled(client, spaces, rows[:50]).add(["new"], rows[50])
    (log,) = tmp_path.glob(f"{ROOT}/*/log-*")
    whole = log.read_bytes()
    for at in (3, 500):
        log.write_bytes(harmed := whole[:at] + b"????" + whole[at + 4 :])
        with wrap(embedded(tmp_path)) as client, pytest.raises(meanbit.SpaceError, match="backup"):
            client.get_collection("docs").add(["more"], rows[51])
        assert log.read_bytes() == harmed
    log.write_bytes(whole + bytes(5000))
    with wrap(embedded(tmp_path)) as client:
        client.get_collection("docs").add(["more"], rows[51])
    with wrap(embedded(tmp_path)) as client:
        assert len(client.get_collection("docs").get(include=["embeddings"])["ids"]) == 52


def test_the_disk_stays_bounded_under_churn(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LEAST_DEAD_BYTES", 2000)
    monkeypatch.setattr(files, "LEAST_LOG_BYTES", 20_000)
    draw, held, sizes = random.Random(0), {}, []
    with wrap(embedded(tmp_path)) as client:
        docs = crashes.create(client)
        empty = size(tmp_path / ROOT)
        for start in range(0, 3000, 100):
            change = Change("add", {str(n): f"{n} 0" for n in range(start, start + 100)})
            gone = dict.fromkeys(draw.sample(sorted(held), max(0, len(held) - 200)))
            for each in filter(
                lambda each: each.documents,
                (Change(("delete", "unwrapped delete")[start >= 1500], gone), change),
            ):
                each.send(client, docs)
                held = each.after(held)
            sizes.append(size(tmp_path / ROOT) - empty)
    assert max(sizes) < 1.7 * 300 * 4 * crashes.DIM
    with wrap(embedded(tmp_path)) as client:
        assert checked_contents(client.get_collection("docs")) == held


def test_a_large_collection_tunes_itself_and_keeps_that(tmp_path, spaces, rows, monkeypatch):
    monkeypatch.setattr(keeper, "TUNED_FROM_VALUES", 500 * 32)
    with wrap(embedded(tmp_path)) as client:
        filled(client, spaces, rows)
    with open_store(f"chroma:{tmp_path}") as store:
        assert store.open("docs").tuning.candidates(10) < 100


@pytest.mark.parametrize(("batch", "tuned_for"), [(100, 800), (20, 320)])
def test_a_load_does_not_outrun_its_tuning(tmp_path, spaces, cone, monkeypatch, batch, tuned_for):
    monkeypatch.setattr(keeper, "TUNED_FROM_VALUES", 100 * 32)
    monkeypatch.setattr(keeper, "BULK_ROWS", 100)
    monkeypatch.setattr("meanbit.core.index.index.LARGE_VALUES", 0)
    monkeypatch.setattr(Upkeep, "begin", lambda _: None)  # The background never gets its turn.
    with wrap(embedded(tmp_path)) as client:
        docs = client.create_collection("docs", space=spaces["compact"])
        for first in range(0, 900, batch):
            docs.add(names(batch, first), cone(batch, 32, first))
    assert meanbit.Index.load(tmp_path / ROOT / str(docs.id)).tuning.rows == tuned_for


def test_deleting_a_collection_deletes_its_vectors(tmp_path, spaces, rows):
    settings = chromadb.Settings(anonymized_telemetry=False, allow_reset=True)
    with wrap(chromadb.PersistentClient(tmp_path, settings)) as client:
        one, two, three = (filled(client, spaces, rows[:9], n) for n in ("one", "two", "three"))
        three.modify(name="renamed")
        client.plain.delete_collection("one")
        client.delete_collection("two")
        assert [path.name for path in (tmp_path / ROOT).iterdir()] == [str(three.id)]
        for gone in (one, two):
            with pytest.raises(chromadb.errors.NotFoundError):
                gone.add(["a"], rows[0])
        client.reset()
        assert not (tmp_path / ROOT).exists()
        assert filled(client, spaces, rows[:9]).query(rows[4])["ids"][0][0] == "4"


def test_a_second_engine_cannot_write_over_the_first(tmp_path, spaces, rows, caplog, monkeypatch):
    monkeypatch.setattr(keeper, "LOOK_SECONDS", 0)
    with wrap(embedded(tmp_path)) as client:
        docs = filled(client, spaces, rows[:50])
        with wrap(embedded(f"{tmp_path}/.")) as other:
            other.get_collection("docs").add(["theirs"], rows[50])
        with pytest.raises(meanbit.CheckFailed, match="only one process"):
            docs.add(["ours"], rows[51])
        assert docs.query(rows[3])["ids"][0][0] == "3" and "miss new records" in caplog.text
    with wrap(embedded(tmp_path)) as client:
        assert client.get_collection("docs").query(rows[50])["ids"][0][0] == "theirs"


def test_a_server_names_the_commands_that_convert_it_and_back(tmp_path, spaces, rows, queries):
    folder = tmp_path / "db"
    with wrap(embedded(folder)) as client:
        filled(client, spaces, rows[:200])

    def served(port):
        remote = chromadb.HttpClient(support.HOST, port, settings=support.settings())
        return wrap(remote).get_collection("docs")

    with support.serving(folder) as port, pytest.raises(meanbit.SpaceError) as refusal:
        served(port)
    told = str(refusal.value).partition("run meanbit ")[2].replace("FOLDER", str(folder))
    for command in told.split(", then meanbit "):
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(command))
        assert not ended.value.code
    with support.serving(folder) as port:
        assert_exact(served(port).query(queries), spaces["compact"], queries, rows[:200], 10)

    steps.migrate(f"chroma:{folder}", "docs", scores="original", to="docs-v3")
    assert steps.cutover(f"chroma:{folder}", "docs").ok
    with wrap(embedded(folder)) as client:
        docs = client.get_collection("docs")
        assert (folder / ROOT / str(docs.id)).is_dir()
        np.testing.assert_array_equal(docs.get(include=["embeddings"])["embeddings"], rows[:200])


@pytest.mark.parametrize("scores", ["original", "centred"])
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
def test_a_stream_gives_the_same_distances_in_either_place(plain, rows, queries, scores, metric):
    plan = meanbit.PendingSpace(32, scores=scores, metric=metric, codec="rotated")
    pair = [wrap(plain, servable=s).create_collection(f"is-{s}", space=plan) for s in (False, True)]
    for step in (lambda docs: docs.add(names(300), rows[:300]), lambda docs: docs.freeze()):
        for docs in pair:
            step(docs)
        ours, theirs = (docs.query(queries) for docs in pair)
        assert ours["ids"] == theirs["ids"]
        np.testing.assert_allclose(ours["distances"], theirs["distances"], 1e-4, 1e-4)
