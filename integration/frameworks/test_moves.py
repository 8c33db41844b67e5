"""Moves between backends, read back through each framework's own store."""

import zlib
from contextlib import closing
from datetime import date

import faiss
import numpy as np
import pytest
from langchain_chroma import Chroma
from langchain_community.vectorstores import FAISS as PlainFAISS
from langchain_core.embeddings import Embeddings
from llama_index.core import MockEmbedding, StorageContext, VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.chroma import ChromaVectorStore as PlainChromaStore
from llama_index.vector_stores.faiss import FaissVectorStore as PlainFaissStore
from qdrant_client import QdrantClient, models

from integration.chroma.support import embedded
from meanbit import InputError
from meanbit.adapters import langchain, llamaindex
from meanbit.adapters.chroma import wrap as wrap_chroma
from meanbit.adapters.faiss import read_index
from meanbit.adapters.qdrant import point_id, wrap
from meanbit.migrate import cutover, finish, migrate, plan, rollback, upgrade, verify

DIM, COUNT = 32, 120
TEXTS = [f"text {n}" for n in range(COUNT)]
IDS = [f"doc/{n}" for n in range(COUNT)]
ABOUT = [{"n": n, "even": n % 2 == 0} for n in range(COUNT)]


class Model(Embeddings):
    def embed_query(self, text):
        return (0.5 + np.random.default_rng(zlib.crc32(text.encode())).normal(size=DIM)).tolist()

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def langchain_source(kind, folder):
    if kind == "faiss":
        PlainFAISS.from_texts(TEXTS, Model(), ABOUT, IDS).save_local("docs")
        return "docs"
    with embedded(folder / "from") as client:
        Chroma("docs", Model(), client=client).add_texts(TEXTS, ABOUT, IDS)
    return "chroma:from"


def assert_finds(store):
    (hit,) = store.similarity_search("text 7", 1)
    assert hit.page_content == "text 7" and ABOUT[7].items() <= hit.metadata.items()


@pytest.mark.parametrize("source", ["chroma", "faiss"])
def test_langchains_documents_go_to_qdrant_and_on_to_the_others(tmp_path, source):
    address, given = langchain_source(source, tmp_path), {"allow_pickle": True}
    report = migrate(address, scores="original", to="qdrant:q", threshold=0.5, **given)
    distance = ((1 - 0.5) * 2**0.5 if source == "faiss" else 0.5) ** 0.5
    assert any(f"becomes {distance:.6g}" in notice for notice in report.notices)
    assert (
        verify(address, to="qdrant:q", **given).ok and cutover(address, to="qdrant:q", **given).ok
    )
    with pytest.raises(InputError, match="one way"):
        rollback(address, to="qdrant:q")
    with closing(QdrantClient(path="q")) as client:
        assert_finds(
            langchain.QdrantVectorStore(
                wrap(client), "docs", Model(), distance=models.Distance.EUCLID
            )
        )
        assert client.retrieve("docs", [point_id("doc/7")])[0].payload["source_id"] == "doc/7"
    for to in "chroma:onward", "out/index.upgraded":
        migrate("qdrant:q", scores="original", to=to)
        assert cutover("qdrant:q", to=to).ok
    with embedded(tmp_path / "onward") as client:
        assert_finds(langchain.Chroma("docs", Model(), client=client))
    assert_finds(langchain.FAISS.load_local("out", Model()))
    assert finish(address, to="qdrant:q", yes=True, **given).removes
    assert plan(address).rows == COUNT


def test_a_move_catches_up_and_verify_names_what_differs(tmp_path):
    address = langchain_source("chroma", tmp_path)
    targets = "edge:shard", "faiss:index.upgraded"
    for to in targets:
        migrate(address, scores="original", to=to)
    with embedded(tmp_path / "from") as client:
        store = Chroma("docs", Model(), client=client)
        store.delete(IDS[:2])
        store.add_texts(["changed", "new"], [{"n": -1}, {"n": -2}], [IDS[5], "late"])
    for to in targets:
        kinds = {found.kind for found in verify(address, to=to).differences}
        assert {"missing", "extra", "vector", "payload"} <= kinds
        changes = migrate(address, scores="original", to=to).changes
        assert (changes.inserted, changes.updated, changes.deleted) == (1, 1, 2)
        assert cutover(address, to=to).ok
    with embedded(tmp_path / "from") as client:
        Chroma("docs", Model(), client=client).delete(["late"])
    assert [cutover(address, to=to).recovered.deleted for to in targets] == [1, 1]


@pytest.mark.parametrize("source", ["chroma", "faiss"])
def test_llamaindexs_nodes_arrive_whole(tmp_path, source):
    vectors = Model().embed_documents(TEXTS)
    nodes = [
        TextNode(text=t, metadata=m, embedding=v)
        for t, m, v in zip(TEXTS, ABOUT, vectors, strict=True)
    ]
    if source == "faiss":
        storage = StorageContext.from_defaults(vector_store=PlainFaissStore(faiss.IndexFlatL2(DIM)))
        VectorStoreIndex(nodes, storage_context=storage, embed_model=MockEmbedding(DIM))
        storage.persist(address := "docs")
    else:
        with embedded(tmp_path / "from") as client:
            PlainChromaStore(client.create_collection("docs")).add(nodes)
        address = "chroma:from"
    migrate(address, scores="original", to="qdrant:q")
    migrate("qdrant:q", scores="original", to="chroma:onward")
    assert verify(address, to="qdrant:q").ok and verify("qdrant:q", to="chroma:onward").ok
    with closing(QdrantClient(path="q")) as client, embedded(tmp_path / "onward") as onward:
        for store in (
            llamaindex.QdrantVectorStore("docs", wrap(client)),
            llamaindex.ChromaVectorStore(wrap_chroma(onward).get_collection("docs")),
        ):
            (hit,) = store.query(VectorStoreQuery(vectors[7], 1)).nodes
            assert (hit.node_id, hit.text, hit.metadata) == (nodes[7].node_id, "text 7", ABOUT[7])


def test_a_file_goes_into_a_database_and_back(tmp_path, cone):
    rows = 3 * cone(200, DIM)
    np.save("my rows.npy", rows)
    assert upgrade("my rows.npy", to="chroma:db").outcome == "upgraded"
    migrate("my rows.npy", "named", scores="original", to="qdrant:q")
    assert "-c named" in verify("my rows.npy", "named", to="qdrant:q").next_step
    with embedded(tmp_path / "db") as client:
        assert wrap_chroma(client).get_collection("my-rows").query(rows[3])["ids"][0][0] == "3"
    migrate("qdrant:q", scores="original", to="back.upgraded")
    np.testing.assert_allclose(read_index("back.upgraded").reconstruct(3), rows[3] / 3, atol=1e-6)


@pytest.mark.parametrize(
    ("point", "named"),
    [
        ({"payload": {"deep": {"a": 1}}}, "its key 'deep' holds"),
        ({"payload": {"#key": 1}}, "reserves"),
        (
            {"vector": {"": [1.0] * DIM, "words": models.SparseVector(indices=[1], values=[1])}},
            "sparse",
        ),
        ({"vector": {}}, "no vector"),
    ],
)
def test_what_cannot_be_carried_is_refused_before_any_write(tmp_path, cone, point, named):
    with closing(QdrantClient(path="q")) as client:
        params = models.VectorParams(size=DIM, distance="Dot")
        client.create_collection("docs", params, {"words": models.SparseVectorParams()})
        client.upload_collection("docs", cone(50, DIM), ids=range(50))
        client.upsert("docs", [models.PointStruct(**{"id": 99, "vector": [1.0] * DIM} | point)])
    with pytest.raises(InputError, match=f"the record 99 cannot be moved to Chroma.*{named}"):
        migrate("qdrant:q", scores="original", to="chroma:db")
    assert not (tmp_path / "db").exists()


def test_a_pickle_is_loaded_only_when_allowed(tmp_path):
    PlainFAISS.from_texts(TEXTS[:2], Model(), [{}, {"day": date(2020, 1, 1)}]).save_local("docs")
    for options, said in ({}, "allow_pickle"), ({"allow_pickle": True}, "its key 'day'"):
        with pytest.raises(InputError, match=said):
            migrate("docs", scores="original", to="qdrant:q", **options)
    assert not (tmp_path / "q").exists()


def test_a_folder_is_recognised_and_the_class_can_be_deployed_first(tmp_path):
    def load():
        return langchain.FAISS.load_local("docs", Model(), allow_dangerous_deserialization=True)

    langchain.FAISS.from_texts(TEXTS, Model(), ABOUT, IDS).save_local("docs")
    assert type(load()) is PlainFAISS
    pickled = (tmp_path / "docs/index.pkl").read_bytes()
    (tmp_path / "docs/index.pkl").write_bytes(b"not to be loaded")
    assert migrate("docs", scores="original").target == str(tmp_path / "docs/index.upgraded")
    assert "from meanbit.adapters.langchain import FAISS" in cutover("docs").notices[0]
    finish("docs", yes=True)
    (tmp_path / "docs/index.pkl").write_bytes(pickled)
    assert type(load()) is langchain.FAISS and verify("docs").ok
    assert_finds(load())
    with pytest.raises(InputError, match="finished"):
        rollback("docs")
    assert type(llamaindex.FaissVectorStore(faiss.IndexFlatL2(DIM))) is PlainFaissStore
