"""The wrapper beside a plain FAISS index, in every layout."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pytest

import meanbit
from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.arrays.exact import recall, top_k, unit
from meanbit.core.errors import InputError, SpaceError

IP, L2 = faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2
LAYOUTS = {
    "index": ("original", "allocated", None),
    "binary-flat": ("original", "binary-centred", "binary-flat"),
    "binary-ivf": ("original", "rotated", "binary-ivf"),
    "binary-hnsw": ("original", "rotated", "binary-hnsw"),
    "floats": ("centred", None, None),
}


@pytest.fixture(params=LAYOUTS)
def upgrade(request, fitted):
    scores, codec, kind = LAYOUTS[request.param]

    def make(index):
        metric = "euclid" if index.metric_type == L2 else "dot"
        return wrap(index, fitted(scores, metric, codec), kind=kind)

    return make


def twin(wrapped, vectors):
    """A flat index that must give the wrapper's replies, and what to ask it with."""
    plain = faiss.IndexFlat(wrapped.d, wrapped.metric_type)
    plain.add(wrapped.space.prepare(vectors))
    return plain, wrapped.space.prepare_queries


def assert_same(found, expected):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    assert [each.dtype for each in found] == [each.dtype for each in expected]


@pytest.mark.parametrize("metric_type", [IP, L2])
def test_it_renumbers_pads_and_selects_as_a_flat_index_does(
    upgrade, vectors, queries, tmp_path, metric_type
):
    index = upgrade(faiss.IndexFlat(32, metric_type))
    assert_same(index.search(queries, 5), faiss.IndexFlat(32, metric_type).search(queries, 5))
    index.add(vectors[:3])
    plain, ask = twin(index, vectors[:3])
    assert_same(index.search(queries, 5), plain.search(ask(queries), 5))

    held, random = vectors[:3], np.random.default_rng(0)
    for step in range(4):
        fresh = vectors[100 * step + 3 :][:15]
        index.add(fresh)
        plain.add(index.space.prepare(fresh))
        gone = random.choice(plain.ntotal, 5, replace=False)
        removal = faiss.IDSelectorBatch(gone) if step % 2 else np.append(gone, [-1, 10**6])
        assert index.remove_ids(removal) == plain.remove_ids(gone) == 5
        held = np.delete(np.vstack([held, fresh]), gone, 0)
        if step % 2:
            write_index(index, tmp_path / "index")
            index = read_index(tmp_path / "index") if step == 1 else index
        assert index.ntotal == plain.ntotal
        np.testing.assert_allclose(index.reconstruct_n(0, index.ntotal), held, atol=1e-5)
        for selector in (None, faiss.IDSelectorRange(2, 9), faiss.IDSelectorBatch([900])):
            params = selector and faiss.SearchParameters(sel=selector)
            assert_same(
                index.search(queries, 8, params=params),
                plain.search(ask(queries), 8, params=params),
            )


@pytest.mark.parametrize("metric_type", [IP, L2])
def test_range_search_gives_what_faiss_gives(upgrade, vectors, queries, metric_type):
    index = upgrade(faiss.IndexFlat(32, metric_type))
    index.add(vectors[:200])
    plain, ask = twin(index, vectors[:200])
    radius = float(plain.search(ask(queries), 50)[0][:, -1].mean())
    params = faiss.SearchParameters(sel=faiss.IDSelectorRange(0, 150))
    limits, found, ids = index.range_search(queries, radius, params=params)
    wanted_limits, wanted, wanted_ids = plain.range_search(ask(queries), radius, params=params)
    np.testing.assert_array_equal(limits, wanted_limits)
    for part in map(slice, limits[:-1], limits[1:]):
        order = np.argsort(ids[part])
        assert_same((found[part][order], ids[part][order]), (wanted[part], wanted_ids[part]))


def test_given_ids_are_kept_and_never_doubled(upgrade, build, vectors):
    index = upgrade(build("IVF4,Flat", ids=np.arange(1500) * 2))
    assert index.remove_ids(np.array([0, 1, 2])) == 2
    np.testing.assert_allclose(index.reconstruct(4), vectors[2], atol=1e-5)
    with pytest.raises(InputError, match="row 1 is a duplicate of id 4"):
        index.add_with_ids(vectors[:2], [1, 4])
    with pytest.raises(InputError, match="id 2 is not in"):
        index.reconstruct(2)
    index.add(vectors[:1])
    assert (index.ntotal, index.ids[-1]) == (1499, 2999)


@pytest.mark.parametrize("share", [1, 0.5, 0.002])
def test_tuned_search_meets_its_recall_under_any_filter(upgrade, build, vectors, cone, share):
    index, asked = upgrade(build()), cone(100, 32, 2)
    index.tune(0.97, cone(200, 32, 3))
    allowed = np.flatnonzero(np.random.default_rng(0).random(1500) <= share)
    inner = faiss.SearchParameters(sel=faiss.IDSelectorBatch(allowed))
    ids = index.search(
        asked, 10, params=faiss.IndexRefineSearchParameters(base_index_params=inner)
    )[1]
    assert np.isin(ids[ids >= 0], allowed).all()
    assert recall(allowed[top_k(index.space.score(asked, vectors[allowed]), 10)], ids) >= 0.95


def test_plain_writers_cannot_save_it_without_its_space(upgrade, build, tmp_path):
    index = upgrade(build())
    assert isinstance(index, faiss.Index)
    (tmp_path / "bare.faiss").write_bytes(b"kept")
    with pytest.raises((TypeError, AssertionError)):
        faiss.write_index(index, str(tmp_path / "bare.faiss"))
    with pytest.raises((TypeError, AssertionError)):
        faiss.serialize_index(index)
    assert (tmp_path / "bare.faiss").read_bytes() == b"kept"


def test_a_second_writer_cannot_silently_undo_the_first(upgrade, build, vectors, tmp_path):
    write_index(upgrade(build()), tmp_path / "index")
    first, second = read_index(tmp_path / "index"), read_index(tmp_path / "index")
    first.add(vectors[:1])
    write_index(first, tmp_path / "index")
    with pytest.raises(InputError, match="changed since"):
        write_index(second, tmp_path / "index")
    assert read_index(tmp_path / "index").ntotal == 1501


def test_an_index_and_a_wrapper_keep_one_rule(build, fitted, vectors, tmp_path):
    write_index(wrap(build(), fitted()), path := tmp_path / "index")
    bare, wrapped, late = meanbit.Index.load(path), read_index(path), meanbit.Index.load(path)
    wrapped.tune(0.99)
    write_index(wrapped, path)
    bare.add(vectors[:1])
    bare.save(path)
    write_index(wrap(bare), path)
    for stale in (wrapped, wrap(late)):
        with pytest.raises(InputError, match="changed since"):
            write_index(stale, path)
    assert (read_index(path).ntotal, read_index(path).engine.tuning.target) == (1501, 0.99)


def test_labels_follow_their_rows_and_a_bare_index_gives_the_same_ids(
    build, fitted, vectors, tmp_path
):
    index, other = wrap(build(), fitted()), wrap(faiss.IndexFlatIP(32), fitted())
    other.add(vectors[:2])
    index.labels, other.labels = {2: "gone", 9: "nine"}, {1: "merged"}
    index.remove_ids([2, 1499])
    index.merge_from(other)
    write_index(index, tmp_path / "index")
    saved, expected = read_index(tmp_path / "index"), vectors[[9, 1]]
    for each in (index, saved):
        assert (each.labels, each.next_id) == ({8: "nine", 1499: "merged"}, 1500)
        np.testing.assert_array_equal(each.reconstruct_batch([8, 1499]), expected)
    bare = meanbit.Index.load(tmp_path / "index")
    np.testing.assert_array_equal(bare.reconstruct([8, 1499]), expected)


@pytest.mark.parametrize("factory", ["IVF32,Flat", "HNSW4"])
def test_wrapped_centred_floats_are_tuned(build, vectors, cone, factory):
    index, asked = wrap(build(factory), scores="centred"), cone(100, 32, 5)
    assert recall(top_k(index.space.score(asked, vectors), 10), index.search(asked, 10)[1]) >= 0.95


def test_centred_floats_keep_their_recall_as_they_grow(fitted, cone, tmp_path):
    index, rows = (
        wrap(faiss.index_factory(32, "HNSW4", IP), fitted("centred", "dot", None)),
        cone(3000, 32),
    )
    index.add(rows[:100])
    index.tune(0.95, cone(200, 32, 4))
    first, asked = index.engine.effort, cone(100, 32, 5)
    for part in np.array_split(rows[100:], 15):
        write_index(index, tmp_path / "index")
        index = read_index(tmp_path / "index")
        index.add(part)
    truth = top_k(index.space.score(asked, rows), 10)
    assert recall(truth, index.search(asked, 10, candidates=first)[1]) < 0.9
    assert recall(truth, index.search(asked, 10)[1]) >= 0.94


@pytest.mark.parametrize("kind", [None, "binary-flat"])
@pytest.mark.parametrize("rescore", ["float32", "int8"])
def test_zero_vectors_score_as_in_the_plain_index(vectors, kind, rescore):
    plain, rows = faiss.index_factory(32, "L2norm,Flat", IP), vectors.copy()
    rows[7] = 0
    plain.add(rows)
    space = meanbit.fit(rows, scores="original", codec="rotated")
    index = wrap(plain, space, kind=kind, rescore=rescore)
    index.add(rows[7:8])
    plain.add(rows[7:8])
    asked = np.vstack([rows[7], -rows[3]])  # To the second, only zero vectors are not negative.
    found, ids = index.search(asked, 2)
    np.testing.assert_allclose(found, plain.search(asked, 2)[0], atol=1e-6)
    assert sorted(ids[1]) == [7, 1500] and not index.reconstruct(1500).any()


def test_int8_embeddings_are_numbers(vectors):
    plain, rows = faiss.IndexFlatIP(32), (200 * vectors).clip(-127, 127).astype(np.int8)
    index = wrap(plain, scores="original")
    for each in (plain, index):
        each.add(rows)
    found = index.search(rows[:5], 3, candidates=1500)[0]
    np.testing.assert_array_equal(found, plain.search(rows[:5], 3)[0])


def test_a_save_of_only_labels_is_a_change(build, fitted, tmp_path):
    write_index(wrap(build(), fitted()), tmp_path / "index")
    first, second = read_index(tmp_path / "index"), read_index(tmp_path / "index")
    first.labels[5] = "five"
    write_index(first, tmp_path / "index")
    with pytest.raises(InputError, match="changed since"):
        write_index(second, tmp_path / "index")


def test_a_save_of_only_a_tuning_is_no_conflict_and_is_kept(upgrade, build, vectors, tmp_path):
    def tuning(index):
        return getattr(index.engine, "tuning", None) or index.engine.effort

    path = tmp_path / "index"
    write_index(upgrade(build("HNSW8")), path)
    application, stale = read_index(path), read_index(path)
    for target in (0.9, 0.999):
        tuner = read_index(path)
        tuner.tune(target, vectors[:50] + 1, k=40)
        write_index(tuner, path)
    application.add(vectors[:1])
    write_index(application, path)
    saved = read_index(path)
    assert saved.ntotal == 1501
    if isinstance(wanted := tuning(tuner), int):
        assert tuning(saved) == wanted > tuning(stale)
    else:
        assert (tuning(saved).target, tuning(saved).real_queries) == (0.999, True)

    write_index(saved, path)  # changes nothing, but must not hide the addition
    with pytest.raises(InputError, match="changed since"):
        write_index(stale, path)


def test_searches_are_safe_during_writes(upgrade, build, vectors):
    index = upgrade(build("IDMap,Flat", ids=np.arange(1500)))

    def churn():
        for start in range(0, 1200, 100):
            index.remove_ids(np.arange(start + 10, start + 110))
            index.add(-vectors[:100])

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        while not writer.done():
            found, ids = index.search(vectors[:4], 3, allow=np.arange(10))
            scores = index.space.score(vectors[:4], vectors[:10])
            np.testing.assert_allclose(found, np.take_along_axis(scores, ids, 1), atol=1e-5)
        writer.result()


RELOAD = """
import sys, numpy as np
from meanbit.adapters.faiss import read_index
for name in sys.argv[2:]:
    index = read_index(name)
    found, ids = index.search(np.load(sys.argv[1]), 10, candidates=20)
    np.savez(name + ".npz", found=found, ids=ids, fingerprint=index.space.fingerprint)
"""


def test_a_new_process_gives_identical_hits(build, fitted, queries, tmp_path):
    made = {
        str(tmp_path / name): wrap(build(), fitted(scores, "dot", codec), kind=kind)
        for name, (scores, codec, kind) in LAYOUTS.items()
    }
    for path, index in made.items():
        write_index(index, path)
    np.save(tmp_path / "q.npy", queries)
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path / "q.npy", *made], check=True)
    for path, index in made.items():
        again = np.load(path + ".npz")
        assert_same((again["found"], again["ids"]), index.search(queries, 10, candidates=20))
        assert again["fingerprint"] == index.space.fingerprint


@pytest.mark.parametrize("dim", [7, 100, 384, 1001])
def test_packed_codes_rank_as_unpacked_bits_do(cone, dim):
    rows, asked = cone(300, dim), cone(5, dim, 1)
    space = meanbit.fit(rows, scores="original", codec="binary-centred")
    index = wrap(faiss.IndexFlatIP(dim), space, kind="binary-flat")
    index.add(rows)
    bits = np.unpackbits(space.query_bits(asked), axis=1, count=dim, bitorder="little")
    hamming = (bits[:, None] != (rows > space.mean)).sum(2)
    ids = index.search(asked, 10, candidates=10)[1]
    found = np.sort(np.take_along_axis(hamming, ids, 1))
    np.testing.assert_array_equal(found, np.sort(hamming)[:, :10])
    with pytest.raises(InputError, match="packed bits" if dim > 8 else "dimensions"):
        index.add(space.encode(rows))


@pytest.mark.parametrize(
    ("kind", "native"),
    [
        ("binary-flat", faiss.IndexBinaryFlat),
        ("binary-ivf", faiss.IndexBinaryIVF),
        ("binary-hnsw", faiss.IndexBinaryHNSW),
    ],
)
def test_binary_targets_hold_a_native_index(build, fitted, tmp_path, kind, native):
    write_index(wrap(build(), fitted(codec="rotated"), kind=kind), tmp_path / "index")
    (file,) = (tmp_path / "index").glob("*.faiss")
    index = faiss.read_index_binary(str(file))
    assert (type(index), index.ntotal) == (native, 1500)


@pytest.mark.parametrize("factory", ["Flat", "HNSW16", "IVF4,Flat"])
def test_plain_faiss_reads_and_extends_centred_floats(
    build, fitted, vectors, queries, tmp_path, factory
):
    source, path = build(factory), tmp_path / "centred.faiss"
    index = wrap(source, fitted("centred", "dot", None))
    index.remove_ids(np.array([7]))
    index.tune(1.0, queries)
    write_index(index, path)
    plain = faiss.read_index(str(path))
    assert isinstance(plain, faiss.IndexPreTransform)
    assert isinstance(source, type(faiss.downcast_index(plain.index)).__mro__[:2])
    assert_same(plain.search(queries, 5), index.search(queries, 5))

    plain.add_with_ids(3 * queries[:1], np.array([5000])) if "IVF" in factory else plain.add(
        3 * queries[:1]
    )
    faiss.write_index(plain, str(path))
    again = read_index(path)
    expected = np.vstack([np.delete(vectors, 7, 0), queries[:1]])
    np.testing.assert_allclose(again.reconstruct_batch(again.ids), expected, atol=1e-5)


def test_centred_floats_refuse_another_files_space(build, fitted, queries, tmp_path):
    write_index(wrap(build(), fitted("centred", "dot", None)), tmp_path / "a")
    write_index(wrap(build(), meanbit.fit(queries, scores="centred", codec=None)), tmp_path / "b")
    (tmp_path / "b").replace(tmp_path / "a")
    with pytest.raises(SpaceError, match="not centred with"):
        read_index(tmp_path / "a")
    (tmp_path / "a").replace(tmp_path / "c")
    with pytest.raises(SpaceError, match=r"c\.meanbit"):
        read_index(tmp_path / "c")


def test_saving_never_replaces_something_else(upgrade, build, tmp_path):
    faiss.write_index(build(), str(tmp_path / "source.faiss"))
    index, before = upgrade(build()), (tmp_path / "source.faiss").read_bytes()
    for path in (tmp_path / "source.faiss", tmp_path):
        with pytest.raises(InputError, match="not an upgraded index"):
            write_index(index, path)
    assert (tmp_path / "source.faiss").read_bytes() == before


@pytest.mark.parametrize("codec", [None, "allocated"])
@pytest.mark.parametrize("shape", ["blocks", "projection", "queries"])
def test_blocks_projections_and_query_means(build, vectors, queries, tmp_path, codec, shape):
    settings = {
        "blocks": [meanbit.Block(8, centre=False), meanbit.Block(24, weight=2.0)],
        "projection": meanbit.Projection("pca", 16),
        "queries": queries,
    }
    space = meanbit.fit(vectors, scores="centred", codec=codec, **{shape: settings[shape]})
    write_index(wrap(build(), space), tmp_path / "index")
    index = read_index(tmp_path / "index")
    scores = space.score(queries, vectors)
    best = top_k(scores, 5)
    assert_same(
        index.search(queries, 5, candidates=1500), (np.take_along_axis(scores, best, 1), best)
    )
    np.testing.assert_array_equal(index.reconstruct(9), vectors[9])


@pytest.mark.parametrize(
    ("scores", "codec", "kind"),
    [
        ("original", "allocated", None),
        ("centred", None, None),
        ("original", "rotated", "binary-ivf"),
    ],
)
def test_a_stream_is_searchable_before_and_after_the_freeze(vectors, tmp_path, scores, codec, kind):
    pending = meanbit.PendingSpace(32, scores=scores, metric="cosine", codec=codec, min_rows=100)
    index = wrap(faiss.IndexFlatIP(32), pending, kind=kind)
    seen = []
    for start in range(0, 300, 30):
        index.add(vectors[start : start + 30])
        write_index(index, tmp_path / "stream")
        index = read_index(tmp_path / "stream")
        seen.append(type(index.space))
        found, ids = index.search(vectors[[0, start]], 1)
        assert ids.ravel().tolist() == [0, start]
        np.testing.assert_allclose(found, 1, atol=1e-5)
    assert (seen[0], seen[-1]) == (meanbit.PendingSpace, meanbit.Space)
    np.testing.assert_array_equal(index.reconstruct_n(), vectors[:300])


@pytest.mark.parametrize("kind", [faiss.IndexFlatIP, faiss.IndexFlatL2])
def test_a_stream_that_names_no_metric_ranks_as_its_index_does(vectors, queries, kind):
    plain, index = kind(32), wrap(kind(32), meanbit.PendingSpace(32, scores="original"))
    for part in vectors[:100], vectors[100:]:
        plain.add(part)
        index.add(part)
        found = index.search(queries, 3)[0]
        np.testing.assert_allclose(found, plain.search(queries, 3)[0], atol=1e-5)
    assert isinstance(index.space, meanbit.Space)


def test_a_monitor_hears_of_writes_and_results(build, fitted, vectors, queries):
    alarms = []
    monitor = DriftMonitor(alarms.append)
    index = wrap(build(), fitted(), monitor=monitor)
    index.add(vectors[:500])
    index.search(queries, 5)
    assert not alarms
    index.add(np.roll(vectors[:500], 1, axis=1))
    assert [alarm.signal for alarm in alarms] == ["writes"]
    assert (monitor.status().writes, monitor.status().queries) == (1000, 20)


def test_an_index_without_a_space_passes_through(build):
    index = build()
    assert wrap(index) is index


def test_merging_empties_the_other_index(upgrade, vectors):
    index, other = upgrade(faiss.IndexFlatIP(32)), faiss.IndexFlatIP(32)
    index.add(vectors[:5])
    other.add(unit(vectors[5:9]))
    index.merge_from(other)
    assert (index.ntotal, other.ntotal) == (9, 0)
    np.testing.assert_allclose(index.reconstruct(8), unit(vectors)[8], atol=1e-5)


@pytest.mark.parametrize("kind", [None, "binary-flat", "binary-ivf", "binary-hnsw"])
def test_later_rows_near_the_mean_are_found_under_euclid(kind):
    random = np.random.default_rng(0)
    rows = random.standard_normal((1560, 64)) * random.uniform(0.8, 1.2, (1560, 1))
    rows, queries = np.split(rows.astype("f4"), [1510])
    rows[1500:] *= 0.05
    plain = faiss.IndexFlatL2(64)
    plain.add(rows[:1500])
    space = meanbit.fit(rows[:1500], scores="original", metric="euclid", codec="rotated")
    index = wrap(faiss.IndexFlatL2(64), space, kind=kind)
    index.add(rows[:1500])
    for each in (plain, index):
        each.add(rows[1500:])
    true, found = plain.search(queries, 10)[1], index.search(queries, 10, candidates=200)[1]
    assert (true >= 1500).mean() > 0.5
    assert ((found >= 1500).sum(1) >= (true >= 1500).sum(1)).all()
