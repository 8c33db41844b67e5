"""What is particular to migrating Chroma. The steps themselves are in integration/migration."""

import shlex
from dataclasses import replace

import chromadb
import numpy as np
import pytest

from integration.chroma import support
from integration.chroma.support import OLD_VECTORS, Hashed, assert_exact, checksums, embedded, names
from meanbit import migrate as steps
from meanbit.adapters.chroma import wrap
from meanbit.adapters.registry import open_store
from meanbit.cli import main
from meanbit.core.errors import MeanbitError


def test_looking_at_a_folder_leaves_every_byte(tmp_path, rows):
    with embedded(tmp_path) as client:
        client.create_collection("docs").add(names(200), rows[:200])
    before = checksums(tmp_path)
    for step in (steps.diagnose, steps.evaluate, steps.plan):
        step(f"chroma:{tmp_path}")
        assert checksums(tmp_path) == before


def test_an_old_store_is_copied_to_a_new_folder_and_back(old_store, tmp_path):
    before, address, to = checksums(old_store), f"chroma:{old_store}", f"chroma:{tmp_path}/new"
    with pytest.raises(MeanbitError, match="to=chroma:NEW_FOLDER"):
        steps.migrate(address, "docs", scores="original", to="docs-v2")
    steps.migrate(address, "docs", scores="original", to=to)
    assert steps.cutover(address, "docs", to=to).ok
    with wrap(embedded(tmp_path / "new")) as client:
        docs, kept = client.get_collection("docs"), [n for n in range(120) if n != 7]
        assert (docs.space.metric, docs.metadata["hnsw:M"]) == ("cosine", 8)
        queries, ids = OLD_VECTORS[:3] + 0.5, list(map(str, kept))
        assert_exact(docs.query(queries), docs.space, queries, OLD_VECTORS[kept], 10, ids)
        docs.add(["late"], OLD_VECTORS[7])
    assert steps.rollback(address, "docs", to=to).ok
    assert checksums(old_store) == before
    (restored,) = tmp_path.glob("old-restored-*")
    with embedded(restored) as client:
        assert client.get_collection("docs").query(OLD_VECTORS[7])["ids"][0][0] == "late"


def run_the_plan(folder):
    """Run every command that the plan prints. The folder itself must not be the target."""
    (folder.parent / f"{folder.name}-v2").touch()
    told = steps.plan(f"chroma:{folder}", "docs").steps
    commands = [shlex.split(step.partition(": meanbit ")[2]) for step in told]
    order = ["migrate", "verify", "cutover", "rollback", "finish"]
    assert [words[0] for words in commands if words] == order
    for words in filter(None, commands):
        with pytest.raises(SystemExit) as ended:
            main(words)
        assert not ended.value.code
    with wrap(embedded(f"{folder}-v3")) as client:
        assert client.get_collection("docs").space is not None


@pytest.mark.parametrize("old_store", ["0.5.23"], indirect=True)
def test_the_plans_commands_run_on_an_old_folder(old_store):
    before = checksums(old_store)
    run_the_plan(old_store)
    assert checksums(old_store) == before


def test_the_plans_commands_run_on_a_folder_in_use(tmp_path, rows):
    with embedded(tmp_path / "in use") as client:
        client.create_collection("docs").add(names(120), rows[:120])
    with support.serving(tmp_path / "in use"):
        run_the_plan(tmp_path / "in use")


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_a_server_migration_carries_every_setting(connect, scores):
    plain, texts = connect(), [f"text {n}" for n in range(150)]
    schema = chromadb.Schema().delete_index(chromadb.IntInvertedIndexConfig(), key="n")
    graph = chromadb.HnswIndexConfig(max_neighbors=20, ef_search=200)
    schema.create_index(
        chromadb.VectorIndexConfig(space="cosine", embedding_function=Hashed(), hnsw=graph)
    )
    metadata = {"owner": "me", "share": 0.1 + 0.2, "on": True}
    source = plain.create_collection("docs", schema, metadata=metadata, embedding_function=None)
    times = [{"n": n, "at": 1.7e9 + n / 7} for n in range(150)]
    source.add(names(150), Hashed()(texts), times, texts, uris=names(150))
    application = wrap(connect(), refresh=0).get_collection("docs")
    address, before = support.url(plain.database), plain.get_collection("docs").get_model()

    steps.migrate(address, "docs", scores=scores, to="docs-v2")
    assert plain.get_collection("docs").get_model() == before
    assert steps.cutover(address, "docs").ok
    assert application.query(query_texts=texts[9:10], n_results=1)["documents"] == [["text 9"]]
    assert application.space.scores == scores
    assert application.metadata == before.metadata
    assert application.configuration_json == before.configuration_json
    assert not application.schema.keys["n"].int_value.int_inverted_index.enabled
    parts = ["metadatas", "documents", "uris"]
    assert application.get(include=parts) == source.get(include=parts)
    assert [each.name for each in wrap(plain).list_collections() if "meanbit" in each.name] == []


def test_an_erased_distance_key_does_not_change_the_metric(plain, rows, queries):
    source = plain.create_collection("docs", metadata={"hnsw:space": "cosine"})
    source.add(names(150), rows[:150])
    source.modify(metadata={"owner": "me"})
    steps.migrate(plain, "docs", scores="original", to="docs-v2")
    target = wrap(plain).get_collection("docs-v2")
    assert plain.get_collection("docs").metadata == target.metadata == {"owner": "me"}
    ours, theirs = (each.query(queries, n_results=1) for each in (target, source))
    np.testing.assert_allclose(ours["distances"], theirs["distances"], atol=1e-5)


def test_the_plan_claims_no_saving_while_floats_stay_in_the_graph(plain, cone):
    plain.create_collection("docs").add(names(100), cone(100, 384))
    store = open_store(plain)
    large = replace(store.open("docs").describe(), rows=1_000_000)
    ram = {
        option.label: sum(option.ram.values())
        for option in store.assess(large, None, in_place=False).options
    }
    assert ram["centred floats"] >= ram["leave it alone"] > 2 * ram["compact, allocated"]


def test_a_collection_made_with_a_space_can_be_tuned(plain, spaces, rows, cone):
    docs = wrap(plain, refresh=0).create_collection("docs", space=spaces["compact"])
    docs.add(names(600), rows)
    steps.tune(plain, "docs", queries=cone(100, 32, seed=2))
    assert open_store(plain).open("docs").tuning.candidates(10) < 100


def test_copies_mislead_neither_verify_nor_tune(plain, cone):
    vectors, queries = np.repeat(cone(100, 32), 12, 0), cone(150, 32, 1)
    plain.create_collection("docs").add([str(row) for row in range(1200)], vectors)
    steps.migrate(wrap(plain, servable=True), "docs", scores="original", to="docs-v2", code_bytes=6)
    open_store(plain).open("docs-v2").tuning.set_candidates(11, 10)
    assert [found.kind for found in steps.verify(plain, "docs").differences] == ["recall"]
    assert steps.tune(plain, "docs").ok and steps.verify(plain, "docs", queries=queries).ok
