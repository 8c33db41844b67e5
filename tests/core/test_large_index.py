"""What only a large index does: second copies, saves in parts, and upkeep in the background."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import meanbit
from meanbit.core.arrays.exact import recall, top_k
from meanbit.core.index import index as index_module
from meanbit.core.index import partitions, segments, upkeep, vector_file
from tests.core.test_index import assert_best, clustered


def tuned(rows, copies=1, **settings):
    space = meanbit.fit(rows[:1000], **{"scores": "original", "code_bytes": 24, **settings})
    index = meanbit.Index(space, copies=copies)
    index.add(rows)
    index.tune(0.95, clustered(200, seed=1))
    return index


@pytest.mark.parametrize(
    "settings",
    [{}, {"metric": "euclid"}, {"scores": "centred"}, {"codec": "rotated", "code_bytes": None}],
)
def test_two_copies_give_each_row_once_through_writes_and_saves(tmp_path, settings):
    rows, queries = clustered(14_000), clustered(100, seed=2)
    index = tuned(rows[:12_000], 2, **settings)
    index.add(rows[12_000:])
    index.search(queries)
    index.remove(range(100))
    index.upsert(rows[100:150], range(100, 150))
    index.save(tmp_path)
    exact = index.space.score(queries, rows[100:])
    for each in index, meanbit.Index.load(tmp_path):
        assert each.copies == 2 and each.nbytes > 2 * len(each) * each.space.code_bytes
        assert recall(top_k(exact, 10), each.search(queries)[1] - 100) >= 0.93
        scores, ids = each.search(queries, 20, candidates=20, probed_share=1)
        assert all(len(set(row)) == 20 for row in ids.tolist()) and ids.min() >= 100
        scores, ids = each.search(queries, 20, candidates=3000, probed_share=1)
        assert_best(exact, scores, ids - 100)
        np.testing.assert_array_equal(each.codes([120, 7000]), each.space.encode(rows[[120, 7000]]))


def test_a_second_copy_lets_half_as_many_partitions_find_more(cone):
    rows, queries = cone(20_000, 24), cone(200, 24, 1)
    truth, found = top_k(queries @ rows.T, 10), {}
    for copies in 1, 2:
        index = meanbit.Index(
            meanbit.fit(rows[:1000], scores="original", code_bytes=16), copies=copies
        )
        index.add(rows)
        index.tune(0.9, queries)
        found[copies] = recall(
            truth, index.search(queries, 10, candidates=99, probed_share=0.06 / copies)[1]
        )
    assert found[2] > found[1]
    with pytest.raises(meanbit.InputError, match="needs vectors"):
        meanbit.Index(index.space, None, copies=2)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_filter_is_right_for_queries_inside_and_outside_it(copies, monkeypatch):
    monkeypatch.setattr(index_module, "_FEW_PARTITIONS", 2)
    rows, queries = clustered(20_000), clustered(200, seed=2)
    index, by_topic = tuned(rows, copies), np.argsort(rows @ queries[0])
    for allow in by_topic[:12_000], by_topic[:2000], by_topic[::10]:
        truth, prepared = allow[top_k(queries @ rows[allow].T, 10)], meanbit.Filter(allow)
        at_once = index.search(queries, allow=allow)[1]
        singly = np.vstack([index.search(query, allow=allow)[1] for query in queries])
        reused = np.vstack([index.search(query, allow=prepared)[1] for query in queries])
        for found in at_once, singly, reused:
            assert set(found.ravel()) <= set(allow) and recall(truth, found) >= 0.94


@pytest.mark.parametrize("metric", ["dot", "euclid"])
def test_huge_rows_and_copies_do_not_spoil_the_centres(metric):
    rows, queries = clustered(10_000), clustered(100, seed=2)
    rows[2000:4000], rows[5000:5020] = rows[2000], -1e12 * np.abs(rows[5000:5020])
    index = tuned(rows, 2, metric=metric)
    bars = np.sort(index.space.score(queries, rows))[:, -10:-9]
    assert (index.search(queries)[0] >= bars - 1e-4 * np.abs(bars)).mean() >= 0.93
    assert index.tuning.probed_share < 0.5


def test_centres_that_stand_for_their_rows_find_more_in_as_many_partitions(cone, monkeypatch):
    rows, queries = cone(20_000, 24), cone(300, 24, 1)
    space, found = meanbit.fit(rows[:1000], scores="original", code_bytes=16), []

    def unmoved(centres, copies, slots, points_of, euclid):
        return centres, partitions.placed(centres, copies, slots, points_of)

    for refined in unmoved, partitions.refined:
        monkeypatch.setattr(partitions, "refined", refined)
        index = meanbit.Index(space, copies=2)
        index.add(rows)
        index.tune(0.9, queries)
        hits = index.search(queries, 10, candidates=99, probed_share=0.01)[1]
        found.append(recall(top_k(queries @ rows.T, 10), hits))
    assert found[1] > found[0] + 0.01


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(vector_file, "FILE_BYTES", 1)
    monkeypatch.setattr(segments, "PART_BYTES", 1 << 14)


def test_a_save_writes_only_the_files_that_changed(tmp_path, small_files):
    rows = clustered(12_000)
    index = tuned(rows, 2)
    index.save(tmp_path)
    reader, before = meanbit.Index.load(tmp_path), set(tmp_path.iterdir())
    code = index._state.partitions.blocks.copy()
    index.remove([5000])
    index.upsert(-rows[:1], [0])
    index.save(tmp_path)
    written = set(tmp_path.iterdir()) - before
    assert len(before) > 80 and len(written) <= 20
    for gone in rows[0], rows[5000]:
        assert all(gone.tobytes() not in path.read_bytes() for path in tmp_path.iterdir())
    loaded = meanbit.Index.load(tmp_path)
    assert (loaded._state.partitions.blocks[: len(code) - 1] != code[:-1]).any(1).sum() == 4
    np.testing.assert_array_equal(loaded.reconstruct(index.ids), index.reconstruct(index.ids))
    np.testing.assert_array_equal(loaded.search(rows[:50]), index.search(rows[:50]))
    np.testing.assert_array_equal(reader.reconstruct(range(12_000)), rows)


@pytest.mark.parametrize("pattern", ["part-*", "vectors-*"])
def test_a_damaged_or_missing_file_is_named(tmp_path, small_files, pattern):
    index = meanbit.Index(meanbit.fit(clustered(300), scores="original"))
    index.add(clustered(3000))
    index.save(tmp_path)
    file = min(tmp_path.glob(pattern))
    for damage in lambda: file.write_bytes(file.read_bytes()[1:]), file.unlink:
        damage()
        with pytest.raises(meanbit.SpaceError, match=file.name):
            meanbit.Index.load(tmp_path)


def test_disk_and_ram_stay_level_under_churn(tmp_path, small_files):
    rows, random = clustered(9000), np.random.default_rng(0)
    index, sizes = tuned(rows), []
    for _ in range(60):
        ids = random.choice(9000, 100, replace=False)
        index.upsert(rows[ids], ids)
        index.save(tmp_path)
        sizes.append((sum(path.stat().st_size for path in tmp_path.iterdir()), index.nbytes))
    assert (np.max(sizes[30:], 0) <= 1.05 * np.max(sizes[:30], 0)).all()
    np.testing.assert_array_equal(meanbit.Index.load(tmp_path).reconstruct(range(9000)), rows)


@pytest.fixture
def held_upkeep(monkeypatch):
    """Background work starts, and then waits until `go` is set."""
    started, go, tidied = threading.Event(), threading.Event(), upkeep.tidied

    def held(state):
        started.set()
        go.wait(60)
        return tidied(state)

    monkeypatch.setattr(index_module, "LARGE_VALUES", 0)
    monkeypatch.setattr(upkeep, "_FEW_ROWS", 100)
    monkeypatch.setattr(upkeep, "tidied", held)
    yield started, go
    go.set()


@pytest.mark.parametrize("job", ["tune", "compact"])
def test_writes_made_during_upkeep_are_all_kept(held_upkeep, job):
    (started, go), rows = held_upkeep, clustered(21_000)
    index, model = tuned(rows[:9000], 2), dict(enumerate(rows[:9000]))

    def put(ids, vectors):
        model.update(zip(index.upsert(vectors, ids).tolist(), vectors, strict=True))

    for first in range(9000, 20_000, 500):
        put(np.arange(500) + (first if job == "tune" else first % 9000), rows[first : first + 500])
    assert started.wait(60)
    put(np.arange(30_000, 30_500), rows[20_000:20_500])
    put(np.arange(200), rows[20_500:20_700])
    for key in (gone := [*range(150, 400), 30_499]):
        del model[key]
    index.remove(gone)
    assert index.tuning.rows == 9000 and index._state.id_map.count > 20_000
    go.set()
    index._upkeep.wait()
    assert index.tuning.rows >= 18_000 if job == "tune" else index._state.id_map.count < 12_000
    ids, stored = np.array(list(model)), np.array(list(model.values()))
    assert sorted(index.ids) == sorted(ids) and index.add(rows[0]).tolist() == [30_500]
    np.testing.assert_array_equal(index.reconstruct(ids), stored)
    np.testing.assert_array_equal(index.codes(ids), index.space.encode(stored))
    assert (index.search(stored[::20], 1)[0] > 0.9999).all()


def test_a_search_does_not_wait_for_new_rows_to_be_sorted_in(held_upkeep):
    (started, go), rows = held_upkeep, clustered(10_000)
    index = tuned(rows[:9000], 2)
    new, none = rows[9000:9900].astype(np.float32), np.empty(0, np.int64)
    index.apply(none, new, index.space.encode(new), np.arange(9000, 9900))
    index._state = replace(index._state, tuning=replace(index.tuning, raised=True))
    assert index.search(rows[9500], 1)[1] == 9500 and started.wait(60)
    index.remove([9500])
    tuning = index.tuning
    go.set()
    index._upkeep.wait()
    assert index._state.partitions.tail == 0 and index.tuning == tuning
    kept, removed = index.search(rows[9499:9501], 1)[1].ravel()
    assert kept == 9499 and removed != 9500


def test_a_tuning_that_was_asked_for_wins_over_upkeep(held_upkeep):
    (started, go), rows = held_upkeep, clustered(2100)
    index = tuned(rows[:1000])
    for part in np.split(rows[1000:], 11):
        index.add(part)
    assert started.wait(60)
    index.tune(0.8)
    go.set()
    index._upkeep.wait()
    assert index.tuning.target == 0.8


def test_upkeep_does_not_keep_a_program_from_ending():
    program = """
from meanbit.core.arrays.parallel import Background, in_parallel
Background(target=lambda: [in_parallel(str, 9, 1, 2) for _ in iter(int, 1)]).start()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_workers_share_saved_shards_whose_hits_are_merged(tmp_path):
    rows, queries, shards = clustered(3000), clustered(9, seed=1), []
    space = meanbit.fit(rows, scores="original", code_bytes=24)
    for number, ids in enumerate([np.arange(2000), np.arange(1500, 3000)]):
        shards.append(meanbit.Index(space))
        shards[-1].add(rows[ids], ids)
        shards[-1].save(tmp_path / str(number))
    assert len(pickle.dumps(shards)) < 1000
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        results = pool.starmap(meanbit.Index.search, [(shard, queries) for shard in shards])
    assert_best(queries @ rows.T, *meanbit.merge_hits(results))
    assert meanbit.merge_hits(results, 30)[1][:, -1].tolist() == [-1] * 9
    with pytest.raises(meanbit.InputError, match="same queries"):
        meanbit.merge_hits([results[0], shards[1].search(queries[:2])])


def test_a_pickle_never_gives_other_rows_than_it_was_made_of(tmp_path):
    rows = clustered(300)
    index = meanbit.Index(meanbit.fit(rows, scores="original"))
    index.add(rows[:200])
    index.save(tmp_path / "index")
    by_path = pickle.dumps(index)
    index.add(rows[200:])
    whole = pickle.dumps(index)
    index.save(tmp_path / "index")
    with pytest.raises(meanbit.InputError, match="saved again"):
        pickle.loads(by_path)
    shutil.rmtree(tmp_path / "index")
    np.testing.assert_array_equal(pickle.loads(whole).reconstruct(range(300)), rows)
