"""With original scores, a threshold at either end admits what it does on the plain store."""

import uuid

import faiss
import langchain_chroma
import langchain_qdrant
import numpy as np
import pytest
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import FAISS as PlainFAISS
from langchain_community.vectorstores.utils import DistanceStrategy
from langchain_core.embeddings import Embeddings
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores import VectorStoreQuery
from qdrant_client import QdrantClient, models

import meanbit
from meanbit.adapters import langchain, llamaindex

pytestmark = pytest.mark.filterwarnings("ignore:Relevance scores must be")

ROWS = 40
TEXTS = [str(row) for row in range(ROWS)]
SCATTERED = np.random.default_rng(5).normal(size=(300, 24)).astype(np.float32)
SCATTERED /= np.linalg.norm(SCATTERED, axis=1, keepdims=True)


class Scattered(Embeddings):
    def __init__(self, length):
        self.length = length

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def embed_query(self, text):
        return (SCATTERED[int(text) if text.isdigit() else 0] * self.length).tolist()


def space_for(backend, metric, length=1, scores="original"):
    codec = "rotated" if backend == "qdrant" else "allocated"
    return meanbit.fit(SCATTERED * length, scores=scores, metric=metric, codec=codec)


def passing(store, text, least):
    hits = store.similarity_search_with_relevance_scores(text, ROWS, score_threshold=least)
    return [document.page_content for document, _ in hits]


@pytest.mark.parametrize(
    ("backend", "metric", "length", "strategy"),
    [
        ("faiss", "euclid", 1, DistanceStrategy.EUCLIDEAN_DISTANCE),
        ("faiss", "euclid", 30, DistanceStrategy.EUCLIDEAN_DISTANCE),
        ("faiss", "euclid", 1, DistanceStrategy.COSINE),
        ("chroma", "euclid", 1, None),
        ("chroma", "euclid", 30, None),
        ("chroma", "cosine", 1, None),
        ("qdrant", "euclid", 1, None),
        ("qdrant", "cosine", 1, None),
    ],
)
async def test_langchain(empty, chroma_client, backend, metric, length, strategy):
    model = Scattered(length)
    client, name = empty(backend, space_for(backend, metric, length))
    if backend == "faiss":
        plain, ours = (
            kind(model, index, InMemoryDocstore(), {}, distance_strategy=strategy)
            for kind, index in ((PlainFAISS, faiss.IndexFlatL2(24)), (langchain.FAISS, client))
        )
    elif backend == "chroma":
        settings = {"hnsw": {"space": "l2" if metric == "euclid" else metric}}
        plain = langchain_chroma.Chroma(
            f"{name}-plain", model, client=chroma_client, collection_configuration=settings
        )
        ours = langchain.Chroma(name, model, client=client)
    else:
        distance, other = models.Distance(metric.capitalize()), QdrantClient(":memory:")
        other.create_collection(name, models.VectorParams(size=24, distance=distance))
        plain = langchain_qdrant.QdrantVectorStore(other, name, model, distance=distance)
        ours = langchain.QdrantVectorStore(client, name, model, distance=distance)
    for store in (plain, ours):
        store.add_texts(TEXTS)
    for least in (-0.2, 0.0, 0.0005, 0.3):
        assert passing(ours, "7", least) == passing(plain, "7", least)
    assert [passing(ours, text, least) for text in TEXTS[:8] for least in (0.9999, 1.0)] == [
        [text] for text in TEXTS[:8] for _ in range(2)
    ]
    retriever = ours.as_retriever(
        search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.0, "k": ROWS}
    )
    assert [each.page_content for each in await retriever.ainvoke("7")] == passing(plain, "7", 0.0)


def test_with_centred_scores_a_threshold_of_0_admits_everything(empty):
    index, _ = empty("faiss", space_for("faiss", "cosine", scores="centred"))
    store = langchain.FAISS(Scattered(1), index, InMemoryDocstore(), {})
    store.add_texts(TEXTS)
    assert (len(passing(store, "7", 0.0)), passing(store, "7", 0.9999)) == (ROWS, ["7"])


@pytest.mark.parametrize("backend", ["faiss", "chroma", "qdrant"])
@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
def test_llamaindex(empty, backend, metric):
    client, name = empty(backend, space_for(backend, metric))
    if backend == "faiss":
        store = llamaindex.FaissVectorStore(client)
    elif backend == "chroma":
        store = llamaindex.ChromaVectorStore(client.get_collection(name, embedding_function=None))
    else:
        store = llamaindex.QdrantVectorStore(name, client=client)
    vectors = SCATTERED[:ROWS]
    store.add(
        [TextNode(id_=str(uuid.UUID(int=n)), embedding=v.tolist()) for n, v in enumerate(vectors)]
    )
    for query in vectors[:8]:
        expected = np.sort(vectors @ query)[::-1]
        if metric == "euclid" or backend == "chroma":
            expected = np.exp((expected - 1) * (2 if metric == "euclid" else 1))
        found = store.query(VectorStoreQuery(query.tolist(), ROWS)).similarities
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert found[0] == 1
