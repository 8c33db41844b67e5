"""Each backend from diagnosis to rollback, by the commands alone."""

import inspect
import os
import re
import shlex
import sqlite3
import tarfile
from contextlib import closing
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import pytest
import typer

import meanbit
import meanbit.migrate
from meanbit.adapters.faiss import read_index, write_index
from meanbit.cli.commands import app
from meanbit.core.arrays.exact import unit


def make_faiss(rows):
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(rows)
    faiss.write_index(index, "my docs.faiss")
    return ["my docs.faiss"], ["--to", "upgraded"]


def make_chroma(rows):
    chromadb = pytest.importorskip("chromadb")
    settings = chromadb.Settings(anonymized_telemetry=False)
    with chromadb.PersistentClient(os.path.abspath("chroma"), settings) as client:
        collection = client.create_collection("docs", embedding_function=None)
        collection.add(ids=[f"d{n}" for n in range(len(rows))], embeddings=rows)
    return ["chroma:chroma", "-c", "docs"], ["--to", "docs-v2"]


def make_qdrant(rows):
    qdrant = pytest.importorskip("qdrant_client")
    client = qdrant.QdrantClient(path="qdrant")
    config = qdrant.models.VectorParams(size=rows.shape[1], distance="Cosine")
    client.create_collection("docs", config)
    client.upload_collection("docs", rows, ids=range(len(rows)))
    client.close()
    return ["qdrant:qdrant", "-c", "docs"], ["--in-place"]


def make_edge(rows, target=()):
    edge = pytest.importorskip("qdrant_edge")
    os.makedirs("shards/docs")
    params = edge.EdgeVectorParams(rows.shape[1], edge.Distance.Cosine)
    shard = edge.EdgeShard.create("shards/docs", edge.EdgeConfig(params))
    points = [edge.Point(*each) for each in enumerate(rows.tolist())]
    shard.update(edge.UpdateOperation.upsert_points(points))
    shard.close()
    return ["edge:shards/docs"], target


def make_old_chroma(rows):
    pytest.importorskip("chromadb")
    with tarfile.open(Path(__file__).parents[1] / "chroma/stores/chroma-0.5.23.tar.xz") as archive:
        archive.extractall("old", filter="data")
    (database,) = Path("old").rglob("chroma.sqlite3")
    with closing(sqlite3.connect(f"file:{database}?immutable=1", uri=True)) as opened:
        (name,) = opened.execute("select name from collections").fetchone()
    return [f"chroma:{database.parent}", "-c", name], None


def printed(cli, outcome):
    """Runs each command that was printed, in order, and gives the last one's outcome."""
    lines = [line.strip() for line in outcome.out.splitlines()]
    commands = [
        each for line in lines if line.startswith("meanbit ") for each in line.split(" && ")
    ]
    assert commands, outcome.out
    return [cli(*shlex.split(command)[1:]) for command in commands][-1]


@pytest.mark.parametrize("make", [make_faiss, make_chroma, make_old_chroma, make_qdrant, make_edge])
def test_the_steps_that_the_plan_prints_run(cli, vectors, make):
    store, _ = make(vectors[:200])
    assert "would remove" in printed(cli, cli("plan", *store)).out


@pytest.mark.parametrize(
    "make",
    [
        make_faiss,
        make_chroma,
        lambda rows: (make_chroma(rows)[0], ["--to", "chroma:new folder"]),
        make_qdrant,
        lambda rows: (make_qdrant(rows)[0], ["--to", "docs-v2"]),
        *(partial(make_edge, target=["--to", to]) for to in ("v2", "edge:shards/v2", "edge:v2")),
    ],
    ids=["faiss", "chroma", "new folder", "in place", "alias", "edge", "beside", "elsewhere"],
)
def test_each_step_prints_a_next_one_that_runs(cli, vectors, make):
    store, target = make(vectors[:200])
    queries = ["--queries", "queries.npy"]
    assert cli("diagnose", *store, "--json").json["diagnosis"]["rows"] == 200
    assert "leave it alone" in printed(cli, cli("status", *store)).out
    copied = cli("migrate", *store, "--scores", "original", *target, *queries)
    to = target if "--to" in target else []
    assert "60 real queries" in cli("verify", *store, *to).out
    assert "tuned" in cli("tune", *store, *to, *queries).out
    assert "cut over" in (switched := printed(cli, copied)).out
    assert cli("drift", *store, *to, "--json").json["shift"] < 0.05
    assert ("cut over" if to else "would remove") in printed(cli, switched).out
    assert "rolled back" in (undone := cli("rollback", *store, *to)).out
    assert "200" in printed(cli, undone).out


def test_a_url_without_its_kind_of_store_is_no_target(cli, vectors):
    before, to = sorted(os.listdir()), "https://me:secret@host"
    error = cli("migrate", "docs.npy", "--scores", "original", "--to", to, status=2).err
    assert "no kind of store" in error and "secret" not in error and sorted(os.listdir()) == before


def test_recall_on_a_lossy_source_says_what_it_is_measured_against(cli, vectors):
    index = faiss.index_factory(64, "SQ4")
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, "lossy.faiss")
    cli("migrate", "lossy.faiss", "--scores", "original", "--to", "upgraded")
    for step in ("verify", "cutover", "verify"):
        notices = cli(step, "lossy.faiss", "--json").json["notices"]
        assert any("measured against those approximations" in notice for notice in notices)


def test_a_difference_exits_1_and_is_named(cli, vectors):
    store, target = make_faiss(vectors)
    cli("migrate", *store, "--scores", "original", *target)
    index = read_index("upgraded")
    index.remove_ids(np.array([1199]))
    write_index(index, "upgraded")
    assert "1199" in cli("verify", *store, *target, status=1).out
    assert cli("verify", *store, *target, "--json", status=1).json["ok"] is False


@pytest.mark.parametrize(("changes", "rows"), [("carry", 100), ("discard", None)])
def test_a_stopped_rollback_goes_on_as_its_message_says(cli, vectors, changes, rows):
    store, target = make_faiss(vectors)
    cli("migrate", *store, "--scores", "original", *target)
    cli("cutover", *store)
    index = read_index("upgraded")
    index.remove_ids(np.arange(100, 1200))
    write_index(index, "upgraded")
    assert f"--changes {changes}" in cli("rollback", *store, status=1).err
    assert cli("status", *store, "--json").json["phase"] == "cut over"
    assert "rolled back" in cli("rollback", *store, "--changes", changes).out
    restored = Path("upgraded.restored.faiss")
    assert (faiss.read_index(str(restored)).ntotal if restored.exists() else None) == rows


def test_a_source_that_cannot_be_read_is_not_taken_for_a_deleted_one(cli, vectors):
    store, target = make_faiss(vectors)
    cli("migrate", *store, "--scores", "original", *target)
    cli("cutover", *store, *target)
    Path(store[0]).write_bytes(Path(store[0]).read_bytes()[:1000])
    for command in ("verify", "cutover", "status"):
        assert "cut short" in cli(command, "upgraded", *target, status=2).err
    Path(store[0]).unlink()
    assert "source has been deleted" in cli("verify", "upgraded", *target).out


def test_commands_and_functions_have_the_same_options():
    for name, command in typer.main.get_command(app).commands.items():
        if name != "demo":
            function = getattr(meanbit.migrate, "evaluate" if name == "eval" else name)
            keywords = inspect.signature(function).parameters.keys() - {"progress", "wanted"}
            assert {each.name for each in command.params} - {"as_json", "report"} == keywords


def test_every_flag_that_a_message_names_exists():
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    sources = Path(meanbit.__file__).parent.rglob("*.py")
    named = {flag for path in sources for flag in re.findall(r"--[a-z][a-z-]+", path.read_text())}
    assert named - flags == {"--help", "--version"}


def test_centring_prints_the_new_cutoff(cli, vectors):
    centred = unit(vectors - vectors.mean(0))
    hits = np.triu(vectors @ vectors.T >= 0.85, 1).sum()
    for command in (["plan"], ["migrate", "--scores", "centred", "--to", "centred.faiss"]):
        out = cli(*command, "docs.npy", "--threshold", "0.85").out
        new = float(re.search(r"Replace 0.85 with ([\d.]+\d)", out)[1])
        assert np.triu(centred @ centred.T >= new, 1).sum() == pytest.approx(hits, rel=0.01)


def test_the_command_that_drift_prints_cures_the_drift(cli, vectors):
    store, target = make_faiss(vectors)
    cli(
        "migrate",
        *store,
        "--scores",
        "original",
        "--code-bytes",
        12,
        "--queries",
        "queries.npy",
        *target,
    )
    cli("cutover", *store, *target)
    assert "no refit" in cli("drift", "upgraded").out
    index = read_index("upgraded")
    index.add(vectors + np.float32(0.05))
    write_index(index, "upgraded")

    command = cli("drift", *store, *target, "--json", status=1).json["command"]
    assert command in cli("drift", "upgraded", status=1).out
    assert command in cli("drift", *store, status=1).out
    refitted = cli(*shlex.split(command)[1:], "--json").json["target"]
    assert (read_index(refitted).ntotal, read_index(refitted).space.code_bytes) == (2400, 12)
    assert read_index(refitted).space.query_mean is not None
    assert cli("drift", refitted, "--json").json["ok"]


@pytest.mark.parametrize(
    ("make", "scores", "metric", "codec"),
    [(make_chroma, "centred", "euclid", None), (make_qdrant, "original", "cosine", "rotated")],
)
def test_a_stale_space_is_refitted_as_drift_says(cli, vectors, make, scores, metric, codec):
    store, target = make(vectors[:150])
    meanbit.fit(vectors + 0.05, scores=scores, metric=metric, codec=codec).save("stale.space")
    cli("migrate", *store, "--scores", scores, "--space", "stale.space", *target)
    cli("cutover", *store)
    command = cli("drift", *store, "--json", status=1).json["command"]
    cli(*shlex.split(command)[1:])
    cli("cutover", *store)
    assert cli("drift", *store, "--json").json["shift"] < 0.05
