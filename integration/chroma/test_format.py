"""A store that an earlier meanbit wrote opens, and gives the hits that it gave then."""

import json
import shutil

import numpy as np
import pytest

from integration.chroma.support import OLD_VECTORS, STORES, embedded
from meanbit.adapters.chroma import wrap
from meanbit.adapters.registry import open_store


@pytest.mark.parametrize(("version", "collections"), [(1, 5), (2, 2)])
def test_format(tmp_path, version, collections):
    shutil.unpack_archive(STORES / f"format-{version}.tar.xz", tmp_path)
    hits = json.loads((tmp_path / "hits.json").read_text())
    assert len(hits) == collections
    with wrap(embedded(tmp_path)) as client:
        for name, then in hits.items():
            docs = client.get_collection(name)
            now = docs.query(OLD_VECTORS[100:103], n_results=3)
            assert now["ids"] == then["ids"]
            np.testing.assert_allclose(now["distances"], then["distances"], atol=1e-5)
            docs.freeze()
            batch, _ = open_store(client).open(name).scan(None, 100, check=True)
            np.testing.assert_allclose(batch.vectors, OLD_VECTORS[:100], atol=1e-5)
            assert not batch.stale.any()
