"""Every kind of FAISS index is read right, or refused by name."""

import faiss
import numpy as np
import pytest

from meanbit.adapters.faiss import wrap
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.exact import similarity, top_k, unit
from meanbit.core.errors import InputError

IP, L2 = faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2
IDS = np.random.default_rng(0).permutation(1500) * 7 + 2**40
EXACT = [
    *(
        (kind, metric)
        for kind in ("Flat", "HNSW8", "IVF4,Flat", "IDMap,Flat")
        for metric in (IP, L2)
    ),
    ("IDMap2,HNSW8", IP),
    ("IDMap,IVF4,Flat", L2),
    ("L2norm,Flat", IP),
    ("L2norm,IDMap,Flat", L2),
    ("IDMap,RR32,L2norm,Flat", IP),
    ("RR32,IVF4,Flat", IP),
    ("PCA32,Flat", L2),
    ("Pad64,Flat", IP),
    ("SQ8,RFlat", IP),
]


def saved(index, tmp_path):
    faiss.write_index(index, str(tmp_path / "source.faiss"))
    return tmp_path / "source.faiss"


@pytest.mark.parametrize(("factory", "metric_type"), EXACT)
def test_ids_and_scores_match_numpy(
    build, fitted, vectors, queries, tmp_path, factory, metric_type
):
    ids = IDS if "IDMap" in factory or "IVF" in factory else None
    index = build(factory, metric_type, ids)
    ids = np.arange(1500) if ids is None else ids
    before = faiss.serialize_index(index)
    cosine = "L2norm" in factory
    metric = "cosine" if cosine else "euclid" if metric_type == L2 else "dot"

    source = open_store(saved(index, tmp_path)).open(None)
    batch = source.read(ids[::-3].tolist())
    assert (source.metric, source.lossy, source.count()) == (metric, "", 1500)
    assert sorted(batch.ids) == sorted(ids[::-3])
    by_id = dict(zip(ids, unit(vectors) if cosine else vectors, strict=True))
    np.testing.assert_allclose(batch.vectors, [by_id[each] for each in batch.ids], atol=1e-5)

    found, labels = wrap(index, fitted(metric=metric)).search(queries, 5, candidates=1500)
    scores = similarity(queries, vectors, metric)
    best = top_k(scores, 5)
    expected = np.take_along_axis(scores, best, 1)
    if metric_type == L2:
        expected = 2 - 2 * expected if cosine else -expected
    np.testing.assert_array_equal(labels, ids[best])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_array_equal(faiss.serialize_index(index), before)


@pytest.mark.parametrize("factory", ["SQ8", "PQ8x4np", "IVF4,PQ8x4fs", "HNSW8,SQ8", "PCA16,Flat"])
def test_lossy_sources_say_so(build, vectors, tmp_path, factory):
    index = build(factory, L2)
    source = open_store(saved(index, tmp_path)).open(None)
    assert "lossy" in source.lossy
    assert np.abs(source.scan(None, 50)[0].vectors - vectors[:50]).mean() < 0.06
    with pytest.warns(UserWarning, match="lossy"):
        wrap(index, scores="centred")


@pytest.mark.parametrize(
    ("factory", "metric_type", "cause"),
    [
        ("Flat", faiss.METRIC_L1, "METRIC_L1"),
        ("LSH", L2, "Hamming"),
        ("PCAW16,Flat", L2, "PCAMatrix changes distances"),
        ("PCA32,Flat", IP, "already centres"),
        ("PCA32,L2norm,Flat", L2, "already centres"),
        ("IVF4,FlatDedup", L2, "cannot give its vectors back"),
        ("IVF4,RaBitQfs", L2, "IndexIVFRaBitQFastScan: FAISS decodes"),
    ],
)
def test_other_combinations_are_refused_by_name(build, tmp_path, factory, metric_type, cause):
    with pytest.raises(InputError, match=cause):
        open_store(saved(build(factory, metric_type), tmp_path)).open(None)


def test_a_binary_index_is_recognised_and_explained(tmp_path):
    index = faiss.IndexBinaryFlat(32)
    faiss.write_index_binary(index, str(tmp_path / "bits.faiss"))
    with pytest.raises(InputError, match="binary index, which holds bits"):
        open_store(tmp_path / "bits.faiss").open(None)
    with pytest.raises(InputError, match="binary index, which holds bits"):
        wrap(index, scores="original")


def test_unusable_ids_are_refused(build):
    with pytest.raises(InputError, match="row 1000 is a duplicate of id 0"):
        wrap(build("IDMap,Flat", ids=np.arange(1500) % 1000), scores="original")
    with pytest.raises(InputError, match="row 0 is -5"):
        wrap(build("IDMap,Flat", ids=np.arange(1500) - 5), scores="original")


def test_a_file_cut_short_is_refused(build, tmp_path):
    path = saved(build(), tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut short"):
        open_store(path).open(None)


def test_a_file_that_changes_while_open_gives_an_error_and_not_other_rows(build, tmp_path):
    source = open_store(saved(build(), tmp_path)).open(None)
    saved(faiss.IndexFlatIP(32), tmp_path)
    with pytest.raises(InputError, match="changed while"):
        source.read([1400])


def test_a_space_in_another_metric_is_refused(build, fitted):
    with pytest.raises(InputError, match="metric='dot'"):
        wrap(build(), fitted(metric="euclid"))
    with pytest.raises(InputError, match="metric='dot'"):
        wrap(build(), fitted(metric="cosine"))
