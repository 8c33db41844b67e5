"""`upgrade` and `finish`, on each kind of store."""

import shlex
from contextlib import closing
from pathlib import Path

import faiss
import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import QdrantClient, models

import meanbit
from integration.chroma.support import embedded, names
from meanbit.adapters import chroma, qdrant
from meanbit.adapters.faiss import read_index
from meanbit.migrate import upgrade


@pytest.fixture
def flat(vectors, tmp_path):
    index = faiss.IndexFlatIP(64)
    index.add(vectors)
    faiss.write_index(index, str(tmp_path / "docs.faiss"))
    return index


def filled(folder, vectors, *collections):
    with embedded(folder) as client:
        for name in collections:
            client.create_collection(name).add(names(len(vectors)), vectors)


def listed(folder):
    with embedded(folder) as client:
        return sorted(each.name for each in client.list_collections())


def test_a_small_index_is_left_alone_and_the_plan_starts_with_why(cli, flat):
    before = set(Path().iterdir())
    found = cli("upgrade", "docs.faiss", "--json").json
    assert found["outcome"] == "left alone" and "too small" in found["advice"]
    assert found["after"]["ram"] > found["before"]["ram"] + 50e6 and set(Path().iterdir()) == before
    lines = [line for line in cli("plan", "docs.faiss").out.splitlines() if line.strip()]
    assert lines[1].startswith("Do not migrate")
    assert [line.split()[0] for line in lines[4:8]] == ["RAM", "one", "disk", "recall"]


def test_an_index_is_upgraded_measured_and_finished(cli, flat, vectors):
    source = Path("docs.faiss").read_bytes()
    found = cli("upgrade", "docs.faiss", "--anyway", "--queries", "queries.npy", "--json").json
    assert found["outcome"] == "upgraded" and found["after"]["recall"] >= 0.95
    assert found["before"]["disk"] == pytest.approx(len(source), rel=0.05)
    assert 20e6 < found["before"]["ram"] < found["after"]["ram"]
    exec(found["line"], scope := {"meanbit": meanbit})
    assert scope["index"].search(vectors[5], 1)[1].tolist() == [[5]]
    assert "upgraded already" in cli("upgrade", "docs.faiss").out

    assert "would remove" in cli("finish", "docs.faiss").out
    flat.add(-vectors[:1])
    faiss.write_index(flat, "docs.faiss")
    source = Path("docs.faiss").read_bytes()
    refusal = cli("finish", "docs.faiss", "--yes", status=1).err
    cli(*shlex.split(refusal.partition("with: meanbit")[2]))
    cli("finish", "docs.faiss", "--yes")
    assert sorted(path.name for path in Path().glob("docs.*")) == [
        "docs.faiss",
        "docs.npy",
        "docs.upgraded",
    ]
    assert Path("docs.faiss").read_bytes() == source and read_index("docs.upgraded").ntotal == 1201
    cli("rollback", "docs.faiss", status=2)


@pytest.mark.parametrize("stage", ["copying", "comparing"])
def test_an_interrupted_upgrade_goes_on(flat, tmp_path, monkeypatch, stage):
    def interrupt(progress):
        if progress.stage == stage and progress.done:
            raise KeyboardInterrupt

    monkeypatch.setattr("meanbit.migrate.study.application.run", lambda *_: (1, 1.0))
    with pytest.raises(KeyboardInterrupt):
        upgrade(tmp_path / "docs.faiss", anyway=True, copies=2, progress=interrupt)
    assert upgrade(tmp_path / "docs.faiss").outcome == "upgraded"
    index = read_index(tmp_path / "docs.upgraded")
    assert (index.ntotal, index.engine.copies) == (1200, 2)
    assert not (tmp_path / "docs-v2.upgraded").exists()


def test_a_shard_file_that_changes_between_the_steps_is_read_again(vectors, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    for number, part in enumerate(np.split(vectors, 2)):
        np.save(folder / f"part-{number}.npy", part)

    def rewrite(progress):
        if progress.stage == "tuning":
            np.save(folder / "part-1.npy", -vectors[600:])

    found = upgrade(folder, anyway=True, recall=0.5, progress=rewrite)
    np.testing.assert_array_equal(read_index(found.target).reconstruct(700), -vectors[700])


def test_a_collection_goes_to_another_qdrant_and_back(cli, cone):
    vectors = cone(60, 64)
    with closing(QdrantClient(path="old")) as client:
        client.create_collection("docs", models.VectorParams(size=64, distance="Dot"))
        client.upload_collection("docs", vectors, [{"n": n} for n in range(60)], range(60))
    where = "qdrant:old", "-c", "docs", "--to", "qdrant:new"
    cli("migrate", *where, "--scores", "original")
    cli("cutover", *where)
    with closing(qdrant.wrap(QdrantClient(path="new"))) as client:
        (hit,) = client.query_points("docs", vectors[5], limit=1).points
        assert hit.payload == {"n": int((vectors @ vectors[5]).argmax())} and client.space("docs")
        client.upsert("docs", [models.PointStruct(id=5000, vector=vectors[0].tolist())])
    cli("rollback", *where)
    with closing(QdrantClient(path="old")) as client:
        (late,) = client.retrieve("docs", [5000], with_vectors=True)
        assert np.allclose(late.vector, vectors[0]) and client.count("docs").count == 61


def test_every_chroma_collection_is_upgraded_and_nothing_is_left_behind(cli, vectors):
    filled(folder := Path("db").resolve(), vectors[:300], "kept", "undone")
    found = cli("upgrade", "chroma:db", "--all", "--anyway", "--json").json["collections"]
    assert [(e["source"], e["outcome"]) for e in found] == [
        ("kept", "upgraded"),
        ("undone", "upgraded"),
    ]
    again = cli("upgrade", "chroma:db", "--all", "--json").json["collections"]
    assert [each["outcome"] for each in again] == ["upgraded already"] * 2
    cli("rollback", "chroma:db", "-c", "undone")
    before = listed(folder)
    assert (
        "kept-before-" in cli("finish", "chroma:db", "-c", "kept").out and listed(folder) == before
    )
    for name in "kept", "undone":
        cli("finish", "chroma:db", "-c", name, "--yes")
    assert [name[:14] for name in listed(folder)] == ["kept", "meanbit-space-", "undone"]
    assert len(list((folder / "meanbit-vectors").iterdir())) == 1
    with embedded(folder) as client:
        for name in "kept", "undone":
            assert chroma.wrap(client).get_collection(name).query(vectors[7])["ids"][0][0] == "7"


def test_with_other_users_it_stops_before_the_switch(vectors, tmp_path):
    filled(tmp_path, vectors[:300], "docs")
    with embedded(tmp_path) as client:
        found = upgrade(client, "docs", anyway=True)
        assert found.outcome == "ready to switch" and found.after.milliseconds > 0
        assert "Pause" in found.steps[0] and "meanbit cutover" in found.steps[1]
        assert len(client.get_collection("docs").peek(1)["embeddings"][0]) == 64


@pytest.mark.parametrize("undone", [False, True])
def test_a_shard_is_upgraded_in_place_and_keeps_one_graph(cli, vectors, undone):
    (path := Path("shard").resolve()).mkdir()
    shard = qe.EdgeShard.create(
        str(path), qe.EdgeConfig(qe.EdgeVectorParams(64, qe.Distance.Cosine))
    )
    shard.update(
        qe.UpdateOperation.upsert_points([qe.Point(*e) for e in enumerate(vectors.tolist())])
    )
    shard.flush()
    shard.close()
    found = cli("upgrade", "edge:shard", "--anyway", "--json").json
    assert found["outcome"] == "upgraded" and found["after"]["ram"] > 0
    if undone:
        cli("rollback", "edge:shard")
    removed = cli("finish", "edge:shard", "--yes", "--json").json["removes"]
    assert ("the graph of the original vector" in removed) != undone
    assert (path / "meanbit").exists() != undone
    assert not cli("finish", "edge:shard", "--json").json["removes"]
    shard = qdrant.wrap(qe.EdgeShard.load(str(path)), path)
    assert shard.query(qe.QueryRequest(1, query=qe.Query.Nearest(vectors[9].tolist())))[0].id == 9
    shard.close()


def test_finish_clears_a_chain_of_migrations_but_not_a_copy_under_way(cli, vectors):
    filled(folder := Path("db").resolve(), vectors[:100], "docs")
    for target in "second", "third":
        cli("migrate", "chroma:db", "-c", "docs", "--scores", "original", "--to", target)
        assert "is copied" in cli("finish", "chroma:db", "-c", "docs", "--yes", status=1).err
        cli("cutover", "chroma:db", "-c", "docs")
    assert len(cli("finish", "chroma:db", "-c", "docs", "--yes", "--json").json["removes"]) == 4
    assert [name[:14] for name in listed(folder)] == ["docs", "meanbit-space-"]
    cli("verify", "chroma:db", "-c", "docs")


EMBEDDER = """
import numpy as np
rows = np.load("docs.npy")
def right(texts): return [rows[int(text.split()[-1])] for text in texts]
def wrong(texts): return rows[: len(texts), ::-1]
"""


def test_questions_are_embedded_by_a_function_that_is_checked(cli, vectors):
    Path("our_embedder.py").write_text(EMBEDDER)
    Path("asked.txt").write_text("\n\n".join(f"about {n}" for n in range(60)))
    Path("asked.jsonl").write_text(
        "".join(f'{{"_id": "q{n}", "text": "a {n}"}}\n' for n in range(60))
    )
    Path("qrels.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"q{n}\t{n}\t1\n" for n in range(60))
    )
    with embedded(Path("db").resolve()) as client:
        client.create_collection("docs").add(names(300), vectors[:300], documents=names(300))
    right, wrong = (("--embed", f"our_embedder:{name}") for name in ("right", "wrong"))
    made = cli(
        "plan", "chroma:db", "--queries", "asked.jsonl", *right, "--qrels", "qrels.tsv", "--json"
    ).json
    assert not made["stand_ins"] and made["ranking"]["rows"][0]["ndcg"]["value"] == 1
    assert made["command"].endswith("--queries asked.jsonl --embed our_embedder:right")
    migrating = (
        "migrate",
        "chroma:db",
        "--scores",
        "original",
        "--to",
        "new",
        "--queries",
        "asked.txt",
    )
    assert "--model or --embed" in cli(*migrating, status=2).err
    assert "did not make the vectors" in cli(*migrating, *wrong, status=2).err
    assert "MODULE:FUNCTION" in cli(*migrating, "--embed", "our_embedder", status=2).err
    assert not cli(*migrating, *right, "--json").json["forecast"]["stand_ins"]


def test_whitening_reaches_every_backend(cli, vectors):
    asked = np.load("queries.npy")
    for to in "white.upgraded", "chroma:db", "edge:shard":
        flags = "--scores", "centred", "--whiten", "--queries", "queries.npy", "--to", to
        assert cli("migrate", "docs.npy", *flags, "--json").json["layout"]["whiten"]
        cli("verify", "docs.npy", "--to", to, "--recall", "0.9")
    index = read_index("white.upgraded")
    exact = index.space.score(asked, vectors)
    np.testing.assert_allclose(index.search(asked, 1)[0][:, 0], exact.max(1), atol=1e-5)
    np.testing.assert_allclose(
        index.search(index.space.as_queries(vectors[:9]), 1)[0], 1, atol=1e-5
    )
    with embedded(Path("db").resolve()) as client:
        reply = chroma.wrap(client).get_collection("docs").query(asked[0], n_results=1)
    assert 1 - reply["distances"][0][0] == pytest.approx(exact[0].max(), abs=1e-5)
    assert (
        "--scores centred"
        in cli("migrate", "docs.npy", "--scores", "original", "--whiten", "--to", "x", status=2).err
    )
