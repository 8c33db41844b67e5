"""What only files bring to a migration: positions as ids, text ids, layouts, restored copies."""

import json
import shutil

import faiss
import numpy as np
import pytest

from meanbit.adapters.faiss import read_index, write_index
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.exact import recall, top_k
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, rollback, verify


@pytest.fixture
def source(build, tmp_path):
    faiss.write_index(build(), str(tmp_path / "source.faiss"))
    return tmp_path / "source.faiss"


@pytest.fixture
def to(tmp_path):
    return str(tmp_path / "target")


@pytest.mark.parametrize(
    "flags",
    [
        {"scores": "centred"},
        {"scores": "original", "rescore": "int8"},
        {"scores": "original", "codec": "binary-centred", "index": "binary-flat"},
        {"scores": "original", "index": "binary-ivf", "rescore": "float16"},
        {"scores": "centred", "index": "binary-hnsw"},
    ],
    ids=lambda flags: "-".join(flags.values()),
)
def test_each_layout_meets_its_recall_and_leaves_the_source(source, to, vectors, cone, flags):
    before, asked = source.read_bytes(), cone(100, 32, 5)
    migrate(source, to=to, queries=cone(100, 32, 4), **flags)
    index = read_index(to)
    assert recall(top_k(index.space.score(asked, vectors), 10), index.search(asked, 10)[1]) >= 0.94
    assert verify(source, to=to).ok
    assert source.read_bytes() == before


@pytest.mark.parametrize("flags", [{}, {"rescore": "none", "recall": 0.2}, {"scores": "centred"}])
def test_catching_up_follows_a_source_that_renumbered(source, to, build, vectors, flags):
    flags = {"scores": "original", **flags}
    migrate(source, to=to, **flags)
    changed = build()
    changed.remove_ids(np.array([1400, 1450]))
    faiss.write_index(changed, str(source))
    assert not verify(source, to=to).ok
    migrate(source, to=to, **flags)
    index = read_index(to)
    assert (index.ntotal, index.next_id) == (1498, 1498)
    assert np.linalg.norm(vectors - index.reconstruct(1400), axis=1).argmin() == 1401


@pytest.mark.parametrize("suffix", [".faiss", ".npy"])
def test_a_rollback_carries_writes_to_a_plain_copy(source, to, vectors, suffix):
    source = source.with_suffix(suffix)
    np.save(source.with_suffix(".npy"), vectors)
    before = source.read_bytes()
    migrate(source, to=to, scores="original")
    cutover(source, to=to)
    index = read_index(to)
    index.remove_ids(np.array([1490]))
    index.add(-vectors[:3])
    write_index(index, to)
    rollback(source, to=to)
    if suffix == ".faiss":
        restored = faiss.read_index(to + ".restored.faiss").reconstruct_n()
    else:
        restored = np.load(to + ".restored.npz")["vectors"]
    np.testing.assert_array_equal(restored, np.vstack([np.delete(vectors, 1490, 0), -vectors[:3]]))
    assert source.read_bytes() == before
    shutil.rmtree(to)
    with pytest.raises(InputError, match="left from an earlier rollback"):
        migrate(source, to=to, scores="original")


@pytest.mark.parametrize("factory", ["IVF32,Flat", "HNSW4"])
def test_centred_floats_keep_the_kind_of_index_and_are_tuned(
    build, source, to, vectors, cone, factory
):
    faiss.write_index(build(factory), str(source))
    migrate(source, to=to, scores="centred")
    plain, asked = faiss.read_index(to), cone(100, 32, 5)
    assert type(faiss.downcast_index(plain.index)) is type(build(factory))
    truth = top_k(read_index(to).space.score(asked, vectors), 10)
    assert recall(truth, plain.search(asked, 10)[1]) >= 0.95


def test_text_ids_travel_as_labels(vectors, tmp_path, to):
    path = tmp_path / "docs.jsonl"

    def export(rows):
        records = ({"id": f"doc-{row}", "embedding": vectors[row].tolist()} for row in rows)
        path.write_text("\n".join(map(json.dumps, records)))
        migrate(path, to=to, scores="original")

    export(range(300))
    export([*range(5, 300), 900])
    index = read_index(to)
    found = index.search(vectors[[7, 900]], 1)[1].ravel()
    assert [index.labels[each] for each in found] == ["doc-7", "doc-900"]
    assert len(index.labels) == index.ntotal == 296
    assert verify(path, to=to).ok


def test_rows_appended_on_both_sides_are_a_conflict_and_both_stay(source, to, build, vectors):
    migrate(source, to=to, scores="original")
    cutover(source, to=to)
    index, plain = read_index(to), build()
    index.add(-vectors[:3])
    write_index(index, to)
    plain.add(-vectors[3:5])
    faiss.write_index(plain, str(source))
    report = cutover(source, to=to)
    assert not report.ok and "(1500, 1501)" in str(report.conflicts)
    assert not verify(source, to=to).ok
    np.testing.assert_array_equal(read_index(to).reconstruct_n(1500), -vectors[:3])

    index.add(plain.reconstruct_n(1500, 2))
    write_index(index, to)
    assert cutover(source, to=to, changes="discard").ok and rollback(source, to=to).ok
    restored = faiss.read_index(to + ".restored.faiss")
    np.testing.assert_array_equal(restored.reconstruct_n(1500, 5), -vectors[:5])


@pytest.mark.parametrize("factory", ["IVF8,PQ8x4np", "RR32,IVF8,PQ8x4fsr"])
def test_a_rollback_keeps_the_codes_of_lossy_lists(build, source, to, vectors, factory):
    faiss.write_index(build(factory, faiss.METRIC_L2), str(source))
    migrate(source, to=to, scores="original")
    cutover(source, to=to)
    for gone in (3, 4):
        index = read_index(to)
        index.remove_ids([gone])
        write_index(index, to)
        assert rollback(source, to=to).ok
    before, after = (open_store(path).open(None) for path in (source, to + ".restored.faiss"))
    assert after.count() == 1498
    kept = list(range(5, 1500))
    np.testing.assert_allclose(after.read(kept).vectors, before.read(kept).vectors, atol=1e-5)


def test_an_upgraded_index_is_refitted_from_its_originals(source, to, vectors):
    migrate(source, to=to, scores="centred")
    migrate(to, to=to + "-2", scores="original")
    np.testing.assert_allclose(read_index(to + "-2").reconstruct_n(), vectors, atol=1e-5)


def test_arrays_and_indexes_in_memory_are_sources(build, vectors, to):
    for name, held in (("array", vectors), ("index", build())):
        migrate(held, to=to + name, scores="original")
        np.testing.assert_array_equal(read_index(to + name).reconstruct_n(), vectors)


def test_a_code_that_does_not_match_its_vector_is_found(source, to, tmp_path):
    migrate(source, to=to, scores="original")
    (file,) = (tmp_path / "target").glob("vectors-*.bin")
    rows = np.memmap(file, np.float32).reshape(-1, 32)
    rows[5] = rows[6]
    assert open_store(to).open(None).read([4, 5, 6], check=True).stale.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"codec": "allocated", "index": "binary-flat"}, "sign bits"),
        ({"index": "binary-flat", "rescore": "none"}, "needs rescoring"),
        ({"codec": "none"}, "changes nothing"),
        ({"to": None, "in_place": True}, "cannot be migrated in place"),
    ],
)
def test_a_refusal_leaves_no_trace(source, to, tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        migrate(source, **{"to": to, "scores": "original", **flags})
    assert list(tmp_path.iterdir()) == [source]


def test_a_bad_row_or_a_taken_target_stops_it_before_any_write(source, to, vectors, tmp_path):
    with pytest.raises(InputError):
        migrate(source, to=str(source), scores="original")
    bad = vectors.copy()
    bad[1234, 3] = np.nan
    np.save(tmp_path / "bad.npy", bad)
    with pytest.raises(InputError, match="1234"):
        migrate(tmp_path / "bad.npy", to=to, scores="original")
    np.savez(tmp_path / "twice.npz", vectors=vectors, ids=[f"{n % 1000}a" for n in range(1500)])
    with pytest.raises(InputError, match=r"row 1000 .* duplicate of id '0a'"):
        migrate(tmp_path / "twice.npz", to=to, scores="original")
    assert not list(tmp_path.glob("target*"))


@pytest.mark.parametrize("factory", ["IDMap,IVF8,Flat", "IVF8,Flat"])
def test_lists_with_a_hash_table_are_migrated_and_restored(build, vectors, tmp_path, to, factory):
    plain = faiss.index_factory(32, factory)
    plain.train(vectors)
    faiss.extract_index_ivf(plain).set_direct_map_type(faiss.DirectMap.Hashtable)
    ids = np.arange(1500) * (3 if "IDMap" in factory else 1)
    plain.add_with_ids(vectors, ids) if "IDMap" in factory else plain.add(vectors)
    faiss.write_index(plain, source := str(tmp_path / "lists.faiss"))
    migrate(source, to=to, scores="original")
    cutover(source, to=to)
    index = read_index(to)
    index.add_with_ids(-vectors[:1], [9000])
    write_index(index, to)
    assert rollback(source, to=to).ok and verify(source, to=to).ok
    restored = open_store(to + ".restored.faiss").open(None).read([9000, int(ids[7])])
    np.testing.assert_array_equal(restored.vectors, [vectors[7], -vectors[0]])
