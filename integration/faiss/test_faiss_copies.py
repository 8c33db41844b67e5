"""Deep copies, pickles and forked children each hold an index of their own."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import meanbit
from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.core.errors import InputError

LAYOUTS = {
    "index": ("Flat", "original", "allocated", None),
    "index-with-ids": ("IVF4,Flat", "original", "allocated", None),
    "binary-flat": ("Flat", "original", "rotated", "binary-flat"),
    "binary-ivf": ("Flat", "original", "rotated", "binary-ivf"),
    "binary-hnsw": ("Flat", "original", "rotated", "binary-hnsw"),
    "floats": ("Flat", "centred", None, None),
    "floats-hnsw": ("HNSW16", "centred", None, None),
    "floats-ivf": ("IVF4,Flat", "centred", None, None),
    "stream": ("Flat", None, None, None),
}
COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda index: pickle.loads(pickle.dumps(index))}


@pytest.fixture(scope="module")
def make(build, fitted):
    def make(layout):
        factory, scores, codec, kind = LAYOUTS[layout]
        pending = meanbit.PendingSpace(32, scores="original", min_rows=5000)
        ids = np.arange(1500)[::-1] * 2 if "IVF" in factory else None
        space = fitted(scores, "dot", codec) if scores else pending
        return wrap(build(factory, ids=ids), space, kind=kind)

    return make


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_answers_alike_and_then_goes_its_own_way(make, queries, tmp_path, layout, copier):
    write_index(make(layout), path := tmp_path / "index")
    index = read_index(path)
    index.add(3 * queries[:2])
    index.remove_ids([4, 8])
    index.labels[0] = "first"
    held = index.reconstruct_batch(index.ids)
    twin = COPIERS[copier](index)
    found, expected = (each.search(queries, 5, candidates=1000) for each in (twin, index))
    np.testing.assert_array_equal(found[1], expected[1])
    assert (twin.labels, twin.next_id) == (index.labels, index.next_id)

    ours, theirs = 3 * queries[2:6], 3 * queries[6:12]
    index.add(ours)
    twin.add(theirs)
    twin.labels.clear()
    for each, added in ((index, ours), (twin, theirs)):
        expected = np.vstack([held, added])
        np.testing.assert_allclose(each.reconstruct_batch(each.ids), expected, atol=1e-5)
        found = each.search(added, 1, candidates=1000)[1].ravel()
        np.testing.assert_array_equal(found, each.ids[-len(added) :])
    write_index(index, path)
    with pytest.raises(InputError, match="changed since"):
        write_index(twin, path)
    assert read_index(path).labels == {0: "first"}
    del index
    assert twin.remove_ids([0]) == 1
    write_index(twin, tmp_path / "twin")
    assert read_index(tmp_path / "twin").ntotal == 1505


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("rescore", ["float32", None])
def test_a_copy_of_an_index_shares_no_later_write(fitted, vectors, queries, copier, rescore):
    index = meanbit.Index(fitted(), rescore, threads=1)
    index.add(vectors[:1000], np.arange(1000)[::-1])
    index.add(vectors[1000:1001])
    twin = COPIERS[copier](index)
    sides = (
        (index, 3 * queries[:5], 2000 + np.arange(5)),
        (twin, 3 * queries[5:10], range(3000, 3005)),
    )
    for each, added, ids in sides:
        each.add(added, ids)
    for each, added, ids in sides:
        assert (len(each), each.threads) == (1006, 1)
        np.testing.assert_array_equal(each.codes(ids), each.space.encode(added))
        np.testing.assert_array_equal(each.ids[-5:], ids)


FORK = """
import os, signal, sys, threading
import faiss, numpy as np
from meanbit.adapters.faiss import read_index, write_index

def hold(index, held, done):
    with index.lock, getattr(index.engine, "_writing", threading.Lock()):
        held.set()
        done.wait()

faiss.omp_set_num_threads(2)
queries = 3 * np.load(sys.argv[1])
for path in sys.argv[2:]:
    index = read_index(path)
    index.add(queries[:1])
    expected = index.search(queries, 5)[1]
    held, done = threading.Event(), threading.Event()
    threading.Thread(target=hold, args=(index, held, done)).start()
    held.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        same = (index.search(queries, 5)[1] == expected).all()
        index.add(queries[1:3])
        write_index(index, path)
        os._exit(int(not same))
    done.set()
    index.add(queries[3:4])
    assert os.waitpid(child, 0)[1] == 0, path
    write_index(index, path + "-parent")
"""


def test_a_forked_child_searches_adds_and_saves(make, queries, tmp_path):
    paths = {str(tmp_path / layout): layout for layout in LAYOUTS}
    for path, layout in paths.items():
        write_index(make(layout), path)
    np.save(tmp_path / "queries.npy", queries)
    subprocess.run([sys.executable, "-c", FORK, tmp_path / "queries.npy", *paths], check=True)
    for path in paths:
        for suffix, added in (("", [0, 1, 2]), ("-parent", [0, 3])):
            index = read_index(path + suffix)
            held = index.reconstruct_batch(index.ids[1500:])
            np.testing.assert_allclose(held, 3 * queries[added], atol=1e-5)
