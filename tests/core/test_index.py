import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meanbit
from meanbit.core.arrays.exact import recall, top_k, unit
from meanbit.core.codecs import CODECS
from meanbit.core.index import vector_file
from meanbit.core.kernels.shortlisting import CACHED_BYTES

METRICS = ["cosine", "dot", "euclid"]


def filled(rows, rescore="float32", **settings):
    index = meanbit.Index(meanbit.fit(rows[:4000], **{"scores": "original", **settings}), rescore)
    index.add(rows)
    return index


def clustered(count, dim=64, seed=0):
    centres = np.random.default_rng(0).standard_normal((300, dim)) + 1
    random = np.random.default_rng(seed)
    rows = centres[random.integers(300, size=count)] + random.standard_normal((count, dim))
    return unit(rows).astype("f4")


def assert_best(exact, scores, ids, tolerance=2e-5):
    """The hits are the best ones and carry their own scores; ties may swap."""
    tolerance *= max(1, np.abs(exact).max())
    np.testing.assert_allclose(scores, np.take_along_axis(exact, ids, 1), atol=tolerance)
    np.testing.assert_allclose(scores, -np.sort(-exact, 1)[:, : ids.shape[1]], atol=tolerance)


@pytest.mark.parametrize("scores", ["original", "centred"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("codec", CODECS)
def test_without_rescoring_hits_are_the_best_codes(cone, scores, metric, codec):
    rows, queries = 3 * cone(1500, 100), 2 * cone(20, 100, 1)
    index = filled(rows, None, scores=scores, metric=metric, codec=codec)
    codes = index.space.encode(rows)
    found = index.search(queries)
    exact = index.space.score_codes(queries, codes)
    if (scores, metric, codec) == ("original", "euclid", "allocated"):
        # The scan knows the true lengths, so it picks better rows than decoding would.
        truth = top_k(index.space.score(queries, rows), 10)
        assert recall(truth, found[1]) >= recall(truth, top_k(exact, 10)) - 0.02
        np.testing.assert_allclose(
            found[0], np.take_along_axis(index.space.score(queries, rows), found[1], 1), rtol=0.25
        )
    else:
        assert_best(exact, *found, 1e-4)  # The scan rounds the query to 16 bits.
    np.testing.assert_array_equal(index.codes([7, 3, 7]), codes[[7, 3, 7]])


@pytest.mark.parametrize("dim", [1, 7, 384, 1001, 4200])
def test_the_scan_serves_any_dimension(cone, dim):
    rows, queries = cone(300, dim) * np.linspace(1, 2, 300, dtype="f4")[:, None], cone(5, dim, 1)
    index = filled(rows, None, codec="binary-centred", metric="dot")
    assert_best(index.space.score_codes(queries, index.space.encode(rows)), *index.search(queries))
    if dim < 4000:
        assert_best(queries @ rows.T, *filled(rows, metric="dot").search(queries, 3))


@pytest.mark.parametrize("rescore", ["float32", "float16", "int8"])
@pytest.mark.parametrize("scores", ["original", "centred"])
@pytest.mark.parametrize("metric", METRICS)
def test_rescored_hits_are_exact(cone, rescore, scores, metric):
    rows = cone(3000, 100) * np.random.default_rng(0).uniform(2, 2.2, (3000, 1)).astype("f4")
    queries = 2 * cone(70, 100, 1)
    index = filled(rows, rescore, scores=scores, metric=metric)
    tolerance = {"float32": 1e-5, "float16": 5e-4, "int8": 1e-2}[rescore]
    assert_best(index.space.score(queries, rows), *index.search(queries), tolerance)
    np.testing.assert_allclose(index.reconstruct([5, 2]), rows[[5, 2]], atol=tolerance / 2)


@pytest.mark.parametrize(
    "settings",
    [
        {"scores": "centred", "blocks": [meanbit.Block(40), meanbit.Block(24, centre=False)]},
        {"scores": "centred", "projection": meanbit.Projection("random", 48), "metric": "euclid"},
        {"scores": "original", "projection": meanbit.Projection("pca", 56)},
        {"scores": "original", "projection": meanbit.Projection("pca", 56), "metric": "euclid"},
    ],
)
def test_blocks_and_projections(settings):
    rows, queries = clustered(3000), clustered(20, seed=1)
    index = filled(rows, **settings)
    assert_best(index.space.score(queries, rows), *index.search(queries))


@pytest.mark.parametrize("rescore", ["float32", None])
def test_short_results_are_padded(cone, rescore):
    index = meanbit.Index(meanbit.fit(cone(50, 16), scores="original"), rescore)
    assert index.search(cone(2, 16), 3)[1].tolist() == [[-1] * 3] * 2
    assert index.range_search(cone(2, 16), -1)[0].tolist() == [0, 0, 0]
    index.add(cone(3, 16), [10, 20, 30])
    scores, ids = index.search(cone(1, 16), 5, candidates=50)
    assert sorted(ids[0]) == [-1, -1, 10, 20, 30]
    assert np.isneginf(scores[0]).tolist() == [False] * 3 + [True] * 2
    assert index.search(cone(1, 16), 2, allow=[])[1].tolist() == [[-1, -1]]


def test_many_equal_vectors_give_distinct_hits(cone):
    index = filled(np.vstack([cone(100, 32), np.repeat(cone(1, 32, 1), 3000, 0)]))
    ids = index.search(cone(1, 32, 1), 50)[1][0]
    assert len(set(ids)) == 50
    assert ids.min() >= 100


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_agree_with_a_dict(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(vector_file, "_IN_RAM_BYTES", 200_000)
    random, pool = np.random.default_rng(seed), clustered(6000)
    space = meanbit.fit(pool[:1000], scores="original", metric=METRICS[seed % 3], code_bytes=24)
    index, model = meanbit.Index(space), {}
    for _ in range(70):
        size = int(random.choice([1, 5, 70, 900]))
        rows = pool[random.integers(6000, size=size)] + random.normal(0, 0.01, (size, 64)).astype(
            "f4"
        )
        ids = random.choice(2500, size, replace=False) * (1 + seed % 2 * 2**40)
        action = random.choice(["add", "upsert", "remove", "save"], p=[0.2, 0.35, 0.35, 0.1])
        if action == "add":
            new = index.add(rows).tolist()
            assert model.keys().isdisjoint(new)
            model.update(zip(new, rows, strict=True))
        elif action == "upsert":
            model.update(zip(index.upsert(rows, ids).tolist(), rows, strict=True))
        elif action == "remove":
            assert index.remove(ids) == sum(model.pop(i, None) is not None for i in ids.tolist())
        else:
            index.save(tmp_path)
            index = meanbit.Index.load(tmp_path) if random.random() < 0.5 else index
        assert sorted(index.ids) == sorted(model)
        assert index.contains(ids).tolist() == [i in model for i in ids.tolist()]
        if len(model) >= 5:
            known = np.array(sorted(model))
            stored = np.array([model[i] for i in known.tolist()])
            np.testing.assert_array_equal(index.reconstruct(known), stored)
            scores, found = index.search(rows[:3], 5)
            assert_best(space.score(rows[:3], stored), scores, np.searchsorted(known, found))


def test_a_long_vector_added_later_leads_every_dot_product_search(cone, tmp_path):
    rows, queries = cone(9000, 64), cone(60, 64, 1)
    index = filled(rows, metric="dot", codec="binary-centred")
    index.tune(0.9, queries)
    index.add(rows[:3] * [[30], [20], [10]])
    index.remove([0, 9001])
    index.save(tmp_path)
    for each in (index, meanbit.Index.load(tmp_path)):
        assert each.search(queries, 2)[1].tolist() == [[9000, 9002]] * 60
        assert each.search(queries[0], 1, allow=[*range(9000), 9002])[1].tolist() == [[9002]]


def test_a_refused_write_changes_nothing(cone):
    index = filled(cone(100, 16))
    with pytest.raises(meanbit.InputError, match=r"row 1 is a duplicate of id 5.*upsert"):
        index.add(cone(2, 16, 1), [500, 5])
    with pytest.raises(meanbit.InputError, match="row 0 is 500, which is not"):
        index.reconstruct([500])
    with pytest.raises(meanbit.InputError, match="rescore=None"):
        index.add_codes(index.space.encode(cone(2, 16)))
    assert index.add(cone(1, 16, 1)).tolist() == [100]


def test_a_full_disk_changes_nothing(cone, monkeypatch):
    monkeypatch.setattr(vector_file, "_IN_RAM_BYTES", 0)
    index, rows = filled(cone(100, 16)), cone(100, 16, 1)
    with monkeypatch.context() as broken:
        broken.setattr(os, "pwrite", lambda *_: (_ for _ in ()).throw(OSError(28, "No space")))
        with pytest.raises(OSError, match="No space"):
            index.upsert(rows, range(50, 150))
    np.testing.assert_array_equal(index.reconstruct(index.ids), cone(100, 16))
    np.testing.assert_array_equal(index.reconstruct(index.add(rows)), rows)


@pytest.mark.parametrize("allowed", [3, 40, 600, 6000])
def test_filters_of_any_width_on_a_tuned_index(allowed):
    rows, queries = clustered(12_000), clustered(60, seed=1)
    index = filled(rows, code_bytes=24)
    index.tune(0.95, queries)
    # The rows least like the queries, which no probe would reach.
    allow = np.argsort(rows @ queries[0])[:allowed]
    found = index.search(queries, allow=[*allow, 10**9])[1]
    assert set(found.ravel()) <= {*allow, -1}
    assert recall(allow[top_k(queries @ rows[allow].T, 10)], found) > 0.95


@pytest.mark.parametrize("threshold", [2.0, 0.7, 0.45, -1.0])
def test_range_search_finds_all_hits_above_the_threshold(threshold):
    rows, queries = clustered(5000), clustered(6, seed=1)
    offsets, scores, ids = filled(rows, code_bytes=24).range_search(queries, threshold)
    for row, exact in enumerate(queries @ rows.T):
        part = slice(offsets[row], offsets[row + 1])
        assert set(np.flatnonzero(exact > threshold + 1e-5)) <= set(ids[part])
        np.testing.assert_allclose(scores[part], exact[ids[part]], atol=1e-5)
        assert (np.diff([*scores[part], threshold]) <= 0).all()


@pytest.mark.parametrize("codec", ["allocated", "rotated"])
@pytest.mark.parametrize("metric", ["cosine", "euclid"])
def test_tuning_meets_its_target_on_new_queries_as_the_index_grows(tmp_path, codec, metric):
    rows, known, queries = clustered(20_000), clustered(300, seed=1), clustered(300, seed=2)
    size = 32 if codec == "allocated" else None
    space = meanbit.fit(rows[:300], scores="original", codec=codec, metric=metric, code_bytes=size)
    index = meanbit.Index(space)
    index.add(rows[:1000])
    assert index.tune(0.9, known).probed_share == 1
    for part in np.array_split(rows[1000:], 95):
        index.add(part)
        if len(index) % 5000 == 0:
            truth = top_k(queries @ rows[: len(index)].T, 10)
            assert recall(truth, index.search(queries)[1]) >= 0.89
    assert index.tuning.rows >= 16_000
    assert index.tuning.probed_share < 0.5
    for k in 100, 400:
        assert recall(top_k(queries @ rows.T, k), index.search(queries, k)[1]) >= 0.89
    index.save(tmp_path)
    np.testing.assert_array_equal(
        meanbit.Index.load(tmp_path).search(queries), index.search(queries)
    )


def test_without_queries_tuning_leaves_a_margin_for_real_ones(real_set):
    data = real_set("wordnet-e5")
    index = meanbit.Index(meanbit.fit(data.sample, scores="original"))
    index.add(data.corpus)
    assert not index.tune(0.95).real_queries
    assert recall(data.truth, index.search(data.queries)[1]) >= 0.95
    assert index.nbytes / len(index) <= 64


def test_a_batch_on_an_index_larger_than_the_cache_equals_single_searches():
    rows, queries = clustered(140_000), clustered(300, seed=1)
    index = filled(rows, code_bytes=64)
    index.remove(range(0, 1000, 3))
    index.add(rows[:100] + 0.1)
    assert index.nbytes > CACHED_BYTES * 1.1
    for settings in (
        {},
        {"probed_share": 0.02, "candidates": 15},
        {"allow": range(0, 140_000, 40)},
    ):
        singly = np.hstack([index.search(query, **settings) for query in queries[::10]])
        np.testing.assert_array_equal(np.array(index.search(queries, **settings))[:, ::10], singly)
    scores, ids = index.search(queries[:9], allow=range(1000, 140_000))
    assert_best(queries[:9] @ rows[1000:].T, scores, ids - 1000)


def test_tuning_needs_vectors(cone):
    with pytest.raises(meanbit.InputError, match="without vectors"):
        filled(cone(50, 16), None).tune()
    with pytest.raises(meanbit.InputError, match="empty"):
        meanbit.Index(meanbit.fit(cone(50, 16), scores="original")).tune()


def test_a_logged_step_removes_and_adds_at_once(cone):
    rows, none = cone(300, 24), np.zeros(0, np.int64)
    index = meanbit.Index(meanbit.fit(rows, scores="original"))
    codes = index.space.encode(rows)
    index.apply(none, rows[:200], codes[:200], np.arange(200))
    index.apply(np.arange(50), rows[200:], codes[200:], np.arange(200, 300))
    index.apply(np.arange(100), rows[:0], codes[:0], none)
    assert index.ids.tolist() == index.search(rows[100:], 1)[1].ravel().tolist()


def test_searches_during_writes_see_whole_states():
    rows = clustered(3000)
    index = filled(rows, code_bytes=24)

    def write():
        for turn in range(60):
            # Ids 0 to 499 only ever hold their own vectors, but keep moving to new slots.
            index.upsert(rows[:500], range(500))
            index.remove(index.add(clustered(100, seed=turn + 1)))

    def read(writer):
        searches = 0
        while not writer.done() or not searches:
            scores, ids = index.search(rows[:20], 2)
            assert ids[:, 0].tolist() == list(range(20))
            assert (scores[:, 1] < 0.999).all()
            searches += 1

    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(write)
        for task in [writer, *(pool.submit(read, writer) for _ in range(3))]:
            task.result()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_does_not_write_over_its_parent(cone, monkeypatch):
    monkeypatch.setattr(vector_file, "_IN_RAM_BYTES", 0)
    index, (wait, go), theirs = filled(cone(100, 16)), os.pipe(), cone(50, 16, 2)
    if (child := os.fork()) == 0:
        try:
            os.read(wait, 1)
            index.add(theirs)
        finally:
            os._exit(len(index))
    ids = index.add(cone(50, 16, 1))
    os.write(go, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 150
    np.testing.assert_array_equal(index.reconstruct(ids), cone(50, 16, 1))


@pytest.mark.parametrize("spread", [0, 0.4])
def test_tuning_without_queries_is_not_misled_by_copies_or_overlapping_chunks(cone, spread):
    chunks = cone(6000, 64, 2)
    vector_file = np.repeat(cone(500, 64), 12, 0) + spread * (chunks - chunks.mean(0))
    space, queries = meanbit.fit(vector_file, scores="original"), cone(300, 64, 1)
    index = meanbit.Index(space)
    index.add(vector_file)
    index.tune(0.95)
    bars = np.sort(space.score(queries, vector_file))[:, -10:-9]
    assert (index.search(queries)[0] >= bars - 1e-6).mean() >= 0.95
    forecast = meanbit.forecast(space, vector_file)
    assert (
        meanbit.forecast(space, vector_file, queries=queries).recall_at(forecast.candidates).low
        > 0.9
    )


@pytest.mark.parametrize("rescore", ["float32", None])
@pytest.mark.parametrize("allowed", [0, 3, 600, 6000, 11_000])
def test_a_reused_filter_finds_what_its_ids_find_and_follows_writes(allowed, rescore):
    rows, queries = clustered(12_000), clustered(40, seed=1)
    index = filled(rows, rescore, code_bytes=24)
    ids = np.append(np.argsort(rows @ queries[0])[:allowed], 20_000)
    reused = pickle.loads(pickle.dumps(meanbit.Filter(ids)))

    def check():
        for query in queries:
            plain = index.search(query, allow=ids)
            np.testing.assert_array_equal(index.search(query, allow=reused), plain)

    check()
    index.remove(ids[:2])
    index.add(queries[:2], [20_000, 20_001])
    check()
    assert index.search(queries[0], 1, allow=reused)[1].tolist() == [[20_000]]


def test_a_filter_does_not_keep_replaced_rows_alive():
    index, reused = filled(clustered(3000)), meanbit.Filter(range(1000))
    index.search(clustered(50, seed=1), allow=reused)
    old = weakref.ref(index._state.vectors)
    index.add(clustered(1, seed=2))
    assert old() is None


def test_reload_takes_up_another_save_and_loses_no_write(cone, tmp_path):
    rows = cone(300, 32)
    writer = filled(rows[:200])
    writer.save(tmp_path)
    reader = meanbit.Index.load(tmp_path)
    assert not reader.reload(tmp_path)
    for step in (200, 201):
        writer.remove([step - 200])
        writer.add(rows[step], [step])
        writer.save(tmp_path)
        assert reader.reload(tmp_path)
        assert not reader.reload(tmp_path)
        np.testing.assert_array_equal(reader.search(rows), writer.search(rows))
    reader.add(rows[250], [250])
    reader.save(tmp_path)
    writer.add(rows[260], [260])
    with pytest.raises(meanbit.InputError, match="would lose them"):
        writer.reload(tmp_path)
    assert writer.contains([250, 260]).tolist() == [False, True]
    filled(rows[100:]).save(tmp_path)
    with pytest.raises(meanbit.SpaceError, match="another Space"):
        reader.reload(tmp_path)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux to empty the cache")
def test_rows_that_are_out_of_the_page_cache_are_read_rightly(tmp_path):
    rows, queries = clustered(12_000), clustered(20, seed=1)
    index = filled(rows)
    index.save(tmp_path)
    warm = index.search(queries)
    for read, expected in [
        (lambda: index.search(queries), warm),
        (lambda: index.reconstruct(index.ids), rows),
    ]:
        index.release()
        with next(tmp_path.glob("vectors-*")).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        np.testing.assert_array_equal(read(), expected)
