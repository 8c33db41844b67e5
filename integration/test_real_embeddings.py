"""Recall on real embeddings that any clone can make: the demo's docstrings, through MiniLM."""

import numpy as np
import pytest

import meanbit
from meanbit.cli.demo_texts import Encoder, docstrings
from meanbit.core.arrays.exact import recall, top_k
from meanbit.migrate.runtime.progress import Meter

ROWS, QUERIES = 2000, 400


@pytest.fixture(scope="session")
def embedded():
    """Documents, queries to tune with, and other queries."""
    pytest.importorskip("onnxruntime")
    try:
        encoder = Encoder(None)
    except meanbit.InputError as error:
        pytest.skip(str(error))
    documents, questions = docstrings()
    if len(documents) < ROWS:
        pytest.skip("this Python has too few source files")
    texts = documents[:ROWS] + questions[:QUERIES]
    vectors = encoder.embed(texts, Meter("embedding", len(texts), None))
    return np.split(vectors, [ROWS, ROWS + QUERIES // 2])


@pytest.fixture(scope="session")
def spaces(embedded):
    codecs = ("binary", "binary-centred", "rotated", "allocated")
    return {codec: meanbit.fit(embedded[0], scores="original", codec=codec) for codec in codecs}


def filled(space, rows, rescore):
    index = meanbit.Index(space, rescore)
    index.add(rows)
    return index


def true_recall(index, rows, queries):
    return recall(top_k(queries @ rows.T, 10), index.search(queries, 10)[1])


@pytest.mark.parametrize(
    ("codec", "least"),
    [("binary", 0.72), ("binary-centred", 0.73), ("rotated", 0.78), ("allocated", 0.85)],
)
def test_codes_alone(embedded, spaces, codec, least):
    rows, _, queries = embedded
    assert true_recall(filled(spaces[codec], rows, None), rows, queries) >= least


@pytest.mark.parametrize("codec", ["rotated", "allocated"])
@pytest.mark.parametrize("real_queries", [True, False])
def test_a_tuned_index_meets_its_target_on_new_queries(embedded, spaces, codec, real_queries):
    rows, known, queries = embedded
    index = filled(spaces[codec], rows, "float32")
    assert index.tune(0.95, known if real_queries else None).candidates < ROWS / 20
    assert true_recall(index, rows, queries) >= 0.95
