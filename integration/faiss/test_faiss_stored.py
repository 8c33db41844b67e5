"""Stores that earlier versions wrote still open, and give the same hits.

Run this file to add stores that are missing. Never rewrite one that has been released.
"""

import json
import shutil
from pathlib import Path

import faiss
import numpy as np
import pytest

import meanbit
from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.adapters.registry import open_store
from meanbit.core import storage
from meanbit.core.errors import InputError

STORED = Path(__file__).parent / "stored"
VECTORS = (1 + np.random.RandomState(0).standard_normal((120, 16))).astype(np.float32)
STORES = {
    "v1-index": ({"scores": "original"}, None),
    "v1-binary-flat": ({"scores": "original", "codec": "binary-centred"}, "binary-flat"),
    "v1-binary-ivf": ({"scores": "original", "codec": "rotated"}, "binary-ivf"),
    "v1-binary-hnsw": ({"scores": "centred", "codec": "rotated"}, "binary-hnsw"),
    "v1-floats": ({"scores": "centred", "codec": None}, None),
    "v1-float-flat": ({"scores": "centred", "codec": None, "queries": VECTORS[:40] + 1}, None),
    "v1-stream": (None, None),
    "v2-index": ({"scores": "original"}, None),
    "v2-binary-flat": ({"scores": "original", "codec": "binary-centred"}, "binary-flat"),
}


def write(name):
    settings, kind = STORES[name]
    pending = meanbit.PendingSpace(16, scores="original")
    space = pending if settings is None else meanbit.fit(VECTORS, **settings)
    index = wrap(faiss.IndexFlatIP(16), space, kind=kind)
    index.add(VECTORS)
    index.remove_ids([3, 50])
    found, ids = index.search(VECTORS[:4], 5, candidates=len(VECTORS))
    hits = {"scores": found.tolist(), "ids": ids.tolist()}
    write_index(index, STORED / name / "index")
    (STORED / name / "hits.json").write_text(json.dumps(hits) + "\n")
    for lock in (STORED / name).rglob("*.lock"):
        lock.unlink()


@pytest.mark.parametrize("name", STORES)
def test_a_stored_index_gives_the_same_hits(name):
    index, hits = read_index(STORED / name / "index"), (STORED / name / "hits.json").read_text()
    found, ids = index.search(VECTORS[:4], 5, candidates=len(VECTORS))
    assert ids.tolist() == json.loads(hits)["ids"]
    np.testing.assert_allclose(found, json.loads(hits)["scores"], atol=1e-5)
    np.testing.assert_allclose(index.reconstruct_n(), np.delete(VECTORS, [3, 50], 0), atol=1e-5)
    stale = open_store(index).open(None).scan(None, len(VECTORS), check=True)[0].stale
    assert stale is None or not stale.any()


@pytest.mark.parametrize("name", [name for name in STORES if not name.endswith("index")])
def test_false_contents_under_a_true_checksum_are_refused_or_harmless(name, tmp_path):
    shutil.copytree(STORED / name, tmp_path / name)
    (file,) = [
        f
        for f in (tmp_path / name).rglob("*")
        if f.is_file() and f.name in ("state", "index.meanbit")
    ]
    kind = {"v1-floats": "centred FAISS index", "v1-stream": "stream"}.get(
        name, "rescored FAISS index"
    )
    version = int(name[1])
    settings, arrays = storage.unpack(kind, version, file.read_bytes())
    forgeries = [
        ({**settings, key: bad}, arrays) for key in settings for bad in (None, 7, "../x", {})
    ]
    for key, array in arrays.items():
        for bad in (array[:-1], array[::-1], np.full_like(array, 125), array.astype(np.float64)):
            forgeries.append((settings, {**arrays, key: bad}))
        forgeries.append((settings, {k: v for k, v in arrays.items() if k != key}))
    refused = 0
    for forgery in forgeries:
        file.write_bytes(storage.pack(kind, version, *forgery))
        try:
            index = read_index(tmp_path / name / "index")
        except InputError:
            refused += 1
        else:
            assert index.contains(index.search(VECTORS[:4], 5, candidates=8)[1].ravel()).all()
    assert refused > len(forgeries) / 2


if __name__ == "__main__":
    for each in STORES:
        if not (STORED / each).exists():
            write(each)
