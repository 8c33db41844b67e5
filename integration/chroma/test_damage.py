"""Where records hold vectors, an unwrapped update harms one at most, and never unnoticed."""

import numpy as np
import pytest

import meanbit
from integration.chroma.conftest import LAYOUTS
from integration.chroma.support import assert_exact, names
from meanbit import migrate as steps
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.wrapper.binding import opened

DIM, COUNT = 200, 300
GRAPH = {"hnsw": {"ef_search": 600}}
HARMED, SOUND = names(5), names(COUNT - 5, 5)


@pytest.fixture(scope="module")
def vectors(cone):
    """Long enough to be packed in two pieces."""
    return cone(COUNT, DIM)


def harm(plain):
    bare = plain.get_collection("docs")
    own, other = bare.get(["4", "9"])["metadatas"]
    garbled = {"~mb0": own["~mb0"][:50] + own["~mb0"][50:].swapcase()}
    changes = [other, dict.fromkeys(other) | {"a": 1}, {"~mb0": other["~mb0"]}, {"~mb1": 7}]
    bare.update(HARMED, metadatas=[*changes, garbled])


def assert_confined_then_mend(docs, vectors):
    for name in HARMED:
        with pytest.raises(meanbit.SpaceError, match=f"record '{name}'.*upsert it"):
            docs.get([name, "20"], include=["embeddings"])
    assert docs.get(["1"])["metadatas"] == [{"a": 1}]
    kept = docs.get(SOUND, include=["embeddings"])["embeddings"]
    np.testing.assert_allclose(kept, vectors[5:], atol=1e-6)
    docs.upsert(HARMED, vectors[:5])
    np.testing.assert_allclose(docs.get(include=["embeddings"])["embeddings"], vectors, atol=1e-6)
    assert docs.query(vectors[:5], n_results=1)["ids"] == [[name] for name in HARMED]


@pytest.mark.parametrize("loaded", [False, True])
def test_compact_searches_leave_damaged_records_out_and_name_them(plain, vectors, caplog, loaded):
    space = meanbit.fit(vectors, scores="original")
    docs = wrap(plain, servable=True).create_collection("docs", space=space)
    docs.add(names(COUNT), vectors)
    if loaded:
        docs.warm()
    harm(plain)
    probes = vectors[[0, 1, 2, 3, 4, 9]]
    assert_exact(docs.query(probes, n_results=3), space, probes, vectors[5:], 3, SOUND)
    assert docs.query(probes[0], ids=names(6))["ids"] == [["5"]]
    assert all(caplog.text.count(f"'{name}'") == 1 for name in HARMED)
    assert_confined_then_mend(docs, vectors)


def test_a_projection_still_finds_damaged_records(plain, vectors):
    projection = meanbit.Projection("pca", 16)
    space = meanbit.fit(vectors, scores="centred", codec=None, projection=projection)
    docs = wrap(plain, servable=True).create_collection("docs", configuration=GRAPH, space=space)
    docs.add(names(COUNT), vectors)
    harm(plain)
    assert_exact(docs.query(vectors[:5]), space, vectors[:5], vectors, 10)
    assert_confined_then_mend(docs, vectors)


def test_a_stream_freezes_around_damaged_records(plain, layout, vectors):
    plan = meanbit.PendingSpace(DIM, **LAYOUTS[layout])
    docs = wrap(plain, servable=True).create_collection("docs", configuration=GRAPH, space=plan)
    docs.add(names(COUNT), vectors)
    harm(plain)
    bare = plain.get_collection("docs")
    early = bare.get(["9"])["metadatas"]
    bare.update(["8"], metadatas=[{"~mbe": None}])
    space = docs.freeze()
    first = 0 if layout == "centred" else 5
    if layout == "centred":
        bare.update(["10"], metadatas=early)
    reply = docs.query(vectors[:12], n_results=3)
    assert_exact(reply, space, vectors[:12], vectors[first:], 3, names(COUNT - first, first))
    assert_confined_then_mend(docs, vectors)


def test_migration_names_damage_and_never_spreads_it(plain, vectors):
    source = plain.create_collection("docs", metadata={"hnsw:space": "ip"})
    source.add(names(COUNT), vectors)
    steps.migrate(wrap(plain, servable=True), "docs", scores="original", to="docs-v2")
    steps.cutover(plain, "docs")
    harm(plain)
    opened(wrap(plain)._api).clear()
    found = {each.kind: each.ids for each in steps.verify(plain, "docs").differences}
    assert found["our vector"] == HARMED
    with pytest.raises(meanbit.SpaceError, match="records '0', '1', '2', '3', '4'"):
        steps.rollback(plain, "docs")
    np.testing.assert_array_equal(source.get(include=["embeddings"])["embeddings"], vectors)
    assert_confined_then_mend(wrap(plain).get_collection("docs"), vectors)
    assert steps.rollback(plain, "docs").ok
