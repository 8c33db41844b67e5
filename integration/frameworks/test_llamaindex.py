import copy
import datetime

import faiss
import numpy as np
import pytest
from llama_index.core import StorageContext, VectorStoreIndex, load_index_from_storage
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeRelationship, QueryBundle, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
from llama_index.vector_stores import faiss as plain_stores
from qdrant_client import AsyncQdrantClient, models

import meanbit
from meanbit.adapters import qdrant
from meanbit.adapters.llamaindex import ChromaVectorStore, FaissVectorStore, QdrantVectorStore
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, rollback, tune

BACKENDS = ["qdrant", "chroma", "faiss"]
EVEN = MetadataFilters(filters=[MetadataFilter(key="side", value=0)])
MODEL = MockEmbedding(embed_dim=24)
PLAIN, UPGRADED = "default__vector_store.json", "default__vector_store.upgraded"


def nodes(vectors, rows=range(60)):
    return [
        TextNode(
            text=str(row),
            embedding=vectors[row].tolist(),
            metadata={"side": row % 2},
            relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=f"doc-{row}")},
        )
        for row in rows
    ]


def indexed(store, vectors):
    context = StorageContext.from_defaults(vector_store=store)
    return VectorStoreIndex(nodes(vectors), storage_context=context, embed_model=MODEL)


def retrieve(index, vector, k, **options):
    retriever = index.as_retriever(similarity_top_k=k, **options)
    return retriever.retrieve(QueryBundle("", embedding=vector.tolist()))


def rows(hits):
    return [int(hit.text) for hit in hits]


def load(folder, name=PLAIN, kind=FaissVectorStore):
    store = kind.from_persist_path(str(folder / name))
    context = StorageContext.from_defaults(vector_store=store, persist_dir=str(folder))
    return load_index_from_storage(context, embed_model=MODEL)


@pytest.fixture
def open_empty(empty):
    def make(backend, space):
        client, name = empty(backend, space)
        if backend == "faiss":
            return FaissVectorStore(client)
        if backend == "chroma":
            return ChromaVectorStore(client.get_collection(name, embedding_function=None))
        return QdrantVectorStore(name, client=client)

    return make


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("scores", "metric", "length"),
    [
        ("centred", "cosine", 1),
        ("centred", "euclid", 500),
        ("original", "euclid", 1),
        ("original", "euclid", 500),
        ("original", "dot", 500),
    ],
)
def test_scores_are_distinct_ordered_and_pass_a_cut_off(
    open_empty, fitted, corpus, backend, scores, metric, length
):
    space, vectors = fitted(backend, scores, metric, length), corpus(length)
    query = (vectors[7] + 0.2 * vectors[99]) / 1.2
    hits = retrieve(indexed(open_empty(backend, space), vectors), query, 60)
    assert rows(hits) == np.argsort(-space.score(query, vectors[:60])[0]).tolist()
    assert (np.diff([1, *(hit.score for hit in hits), 0]) < 0).all()
    assert rows(SimilarityPostprocessor(similarity_cutoff=0.5).postprocess_nodes(hits))[0] == 7


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_filter_mmr_delete_and_clear(open_empty, fitted, corpus, backend, scores):
    vectors = corpus().copy()
    vectors[9] = vectors[7] + 1e-2 * vectors[9]
    space = fitted(backend, scores, "cosine")
    index = indexed(open_empty(backend, space), vectors)
    best = 2 * np.argsort(-space.score(vectors[7], vectors[:60:2])[0])[:3]
    assert rows(retrieve(index, vectors[7], 3, filters=EVEN)) == best.tolist()
    mmr = {"vector_store_query_mode": "mmr", "vector_store_kwargs": {"mmr_threshold": 0.2}}
    assert len({7, 9} & set(rows(retrieve(index, vectors[7], 2, **mmr)))) == 1
    index.delete_ref_doc("doc-7", delete_from_docstore=True)
    index.insert_nodes(nodes(vectors, [70]))
    assert [rows(retrieve(index, vectors[row], 1)) for row in (7, 40, 70)] == [[9], [40], [70]]

    index.vector_store.clear()
    index.insert_nodes(nodes(vectors, [80]))
    (hit,) = retrieve(index, vectors[7], 5)
    cosine = space.score(vectors[7], vectors[80]).item()
    expected = np.exp(cosine - 1) if backend == "chroma" else max(cosine, 0)
    assert hit.score == pytest.approx(expected, abs=2e-3)


def test_faiss_honours_a_list_of_nodes(open_empty, fitted, corpus):
    store = open_empty("faiss", fitted("faiss", "original", "cosine"))
    names = store.add(nodes(corpus()))
    store.delete_nodes([names[1]])
    found = store.query(VectorStoreQuery(corpus()[9].tolist(), 9, node_ids=names[:3]))
    assert sorted(found.ids) == sorted([names[0], names[2]])


async def test_the_async_qdrant_client_is_wrapped_too(fitted, corpus):
    space, client = fitted("qdrant", "centred", "cosine"), AsyncQdrantClient(":memory:")
    config = {"text-dense": models.VectorParams(size=24, distance="Cosine")}
    await qdrant.wrap(client).create_collection("docs", vectors_config=config, space=space)
    store = QdrantVectorStore("docs", aclient=client)
    await store.async_add(nodes(corpus()))
    found = await store.aquery(VectorStoreQuery(corpus()[99].tolist(), similarity_top_k=3))
    exact = np.sort(space.score(corpus()[99], corpus()[:60])[0])[::-1][:3]
    np.testing.assert_allclose(found.similarities, exact, atol=1e-3)


@pytest.mark.parametrize("id_mapped", [False, True])
def test_a_persisted_faiss_store_is_migrated_changed_and_persisted(corpus, tmp_path, id_mapped):
    vectors, flat = corpus(), faiss.IndexFlatL2(24)
    if id_mapped:
        plain = plain_stores.FaissMapVectorStore(faiss.IndexIDMap2(flat))
    else:
        plain = plain_stores.FaissVectorStore(flat)
    indexed(plain, vectors).storage_context.persist(tmp_path)
    source = tmp_path / "default__vector_store.json"
    migrate(source, scores="original", to=str(source.with_suffix(".upgraded")))

    index = load(tmp_path)
    assert rows(retrieve(index, vectors[7], 1)) == [7]
    with pytest.raises(InputError, match="learn_from"):
        index.delete_ref_doc("doc-7")
    index.vector_store.learn_from(index)
    index.delete_ref_doc("doc-7", delete_from_docstore=True)
    index.insert_nodes(nodes(vectors, [70]))
    index.storage_context.persist(tmp_path)

    index = load(tmp_path)
    assert sorted(rows(retrieve(index, vectors[7], 99))) == [*range(7), *range(8, 60), 70]
    assert sorted(rows(retrieve(index, vectors[7], 99, filters=EVEN))) == [*range(0, 60, 2), 70]

    store = plain_stores.FaissVectorStore(faiss.IndexFlatL2(24))
    context = StorageContext.from_defaults(vector_store=store)
    embedded = index.vector_store.embedded_nodes(index)
    back = VectorStoreIndex(embedded, storage_context=context, embed_model=MODEL)
    assert [rows(retrieve(back, vectors[row], 1)) for row in (8, 70)] == [[8], [70]]


@pytest.fixture
def folder(corpus, tmp_path):
    """A plain store, and its upgrade, which has been cut over and persisted."""
    plain = plain_stores.FaissVectorStore(faiss.IndexFlatL2(24))
    indexed(plain, corpus()).storage_context.persist(tmp_path)
    migrate(tmp_path / PLAIN, scores="original", to=tmp_path / UPGRADED)
    cutover(tmp_path / PLAIN)
    store = FaissVectorStore.from_persist_dir(str(tmp_path))
    context = StorageContext.from_defaults(vector_store=store, persist_dir=str(tmp_path))
    store.learn_from(load_index_from_storage(context, embed_model=MODEL))
    context.persist(tmp_path)
    return tmp_path


@pytest.fixture
def save_row(corpus, folder):
    def save(index, row):
        index.insert_nodes(nodes(corpus(), [row]))
        index.storage_context.persist(folder)

    return save


def added(index):
    """The rows past the first 60, which the vector store and the document store must agree on."""
    found = sorted(rows(retrieve(index, np.ones(24), 99)))
    assert found == sorted(rows(index.docstore.docs.values()))
    assert len(found) == index.vector_store.client.ntotal
    return found[60:]


@pytest.mark.parametrize("to", ["refit.upgraded", "elsewhere/refit.upgraded"])
def test_after_a_refit_persist_saves_what_was_loaded(folder, save_row, to):
    migrate(folder / UPGRADED, scores="original", to=folder / to)
    assert repr(str(folder / to)) in cutover(folder / UPGRADED, to=folder / to).notices[0]
    for row in (70, 71):
        save_row(load(folder, to), row)
    assert added(load(folder, to)) == [70, 71]
    assert added(load(folder.rename(folder.with_suffix(".moved")), to)) == [70, 71]


def test_a_tuning_while_the_store_is_open_is_no_conflict(folder, save_row):
    index = load(folder)
    tune(folder / UPGRADED, recall=0.99)
    save_row(index, 70)
    assert added(load(folder)) == [70]
    assert load(folder).vector_store.client.engine.tuning.target == 0.99


@pytest.mark.parametrize("names", [{}, {"index_store_fname": "listing.json"}])
def test_a_second_writer_is_refused_before_anything_is_written(folder, save_row, corpus, names):
    first, second = load(folder), load(folder)
    save_row(first, 70)
    second.insert_nodes(nodes(corpus(), [71]))
    before = {file: file.read_bytes() for file in folder.glob("*.json")}
    with pytest.raises(InputError, match="nothing was saved"):
        second.storage_context.persist(folder, **names)
    assert {file: file.read_bytes() for file in folder.glob("*.json")} == before
    assert added(load(folder)) == [70]


def test_a_stale_save_of_the_vector_store_alone_changes_nothing(folder, save_row):
    first, second = load(folder), load(folder)
    save_row(first, 70)
    tune(folder / UPGRADED)
    with pytest.raises(InputError, match="Read it again"):
        second.vector_store.persist(str(folder / PLAIN))
    assert added(load(folder)) == [70]


@pytest.mark.parametrize("id_mapped", [False, True])
def test_loading_stops_after_going_back_in_the_same_folder(folder, id_mapped):
    index, flat = load(folder), faiss.IndexFlatL2(24)
    embedded = index.vector_store.embedded_nodes(index)
    if id_mapped:
        plain, embedded = plain_stores.FaissMapVectorStore(faiss.IndexIDMap2(flat)), embedded[1:]
    else:
        plain = plain_stores.FaissVectorStore(flat)
    context = StorageContext.from_defaults(vector_store=plain)
    VectorStoreIndex(embedded, storage_context=context, embed_model=MODEL)
    context.persist(folder)
    if not id_mapped:
        (folder / UPGRADED).with_suffix(".nodes").touch()  # as a copy of the folder may
    with pytest.raises(InputError, match="changed since it was migrated"):
        load(folder)


def test_a_late_write_to_the_plain_store_can_be_repeated(folder, save_row, corpus):
    save_row(load(folder, kind=plain_stores.FaissVectorStore), 70)
    with pytest.raises(InputError, match="changed since it was migrated"):
        load(folder)
    assert cutover(folder / PLAIN, changes="discard").ok
    save_row(load(folder), 70)
    assert rows(retrieve(load(folder), corpus()[70], 1)) == [70]


def ask(retriever, vector):
    return rows(retriever.retrieve(QueryBundle("", embedding=vector.tolist())))


@pytest.mark.parametrize("learnt", [False, True])
def test_a_retriever_finds_later_nodes(corpus, tmp_path, learnt):
    plain = plain_stores.FaissVectorStore(faiss.IndexFlatL2(24))
    indexed(plain, corpus()).storage_context.persist(tmp_path)
    migrate(tmp_path / PLAIN, scores="original", to=tmp_path / UPGRADED)
    index = load(tmp_path)
    retrievers = [index.as_retriever(similarity_top_k=1)]
    if learnt:
        index.vector_store.learn_from(index)
        retrievers.append(index.as_retriever(similarity_top_k=1, filters=EVEN))
        index.delete_ref_doc("doc-8", delete_from_docstore=True)
    index.insert_nodes(nodes(corpus(), [70, 8] if learnt else [70]))
    for retriever in retrievers:
        assert [ask(retriever, corpus()[row]) for row in (70, 8)] == [[70], [8]]


def test_a_list_that_once_held_every_node_stays_a_filter(folder, corpus):
    index = load(folder)
    listed = VectorIndexRetriever(index, 99, node_ids=list(index.index_struct.nodes_dict))
    assert len(ask(listed, corpus()[70])) == 60
    index.insert_nodes(nodes(corpus(), [70]))
    assert sorted(ask(listed, corpus()[70])) == list(range(60))


def test_indexes_that_share_a_store_each_find_their_own_nodes(folder, corpus):
    first = load(folder)
    second = VectorStoreIndex([], storage_context=first.storage_context, embed_model=MODEL)
    retrievers = [each.as_retriever(similarity_top_k=99) for each in (first, second)]
    second.insert_nodes(nodes(corpus(), [70]))
    assert [sorted(ask(each, corpus()[70])) for each in retrievers] == [list(range(60)), [70]]


def test_a_migrated_map_store_deletes_nodes_at_once(corpus, tmp_path):
    plain = plain_stores.FaissMapVectorStore(faiss.IndexIDMap2(faiss.IndexFlatL2(24)))
    names = plain.add(nodes(corpus()))
    plain.persist(str(tmp_path / PLAIN))
    migrate(tmp_path / PLAIN, scores="original", to=tmp_path / UPGRADED)
    store = FaissVectorStore.from_persist_dir(str(tmp_path))
    store.delete_nodes([names[0], "unknown"])
    store.delete(names[1])
    assert set(store.query(VectorStoreQuery(corpus()[0].tolist(), 99)).ids) == set(names[2:])


@pytest.mark.parametrize("count", [50, 60, 70])
@pytest.mark.parametrize("listing", ["index_store.json", "listing"])
def test_a_plain_rebuild_is_neither_ignored_nor_overwritten(folder, corpus, count, listing):
    running = load(folder)
    (folder / "index_store.json").unlink()
    plain = plain_stores.FaissVectorStore(faiss.IndexFlatL2(24))
    context = StorageContext.from_defaults(vector_store=plain)
    VectorStoreIndex(nodes(corpus(), range(count)), storage_context=context, embed_model=MODEL)
    context.persist(folder, index_store_fname=listing)
    with pytest.raises(InputError, match="changed since it was migrated"):
        FaissVectorStore.from_persist_dir(str(folder))
    if count != 60:
        with pytest.raises(InputError, match="changed since it was migrated"):
            running.storage_context.persist(folder)


def test_loading_stops_after_a_rollback(folder):
    rollback(folder / PLAIN)
    with pytest.raises(InputError, match="rolled back"):
        load(folder)
    assert FaissVectorStore.from_persist_dir(str(folder), check_source=False).client.ntotal == 60


def test_metadata_that_the_docstore_could_not_save_is_refused_when_added(folder, corpus):
    index, (good, bad) = load(folder), nodes(corpus(), [70, 71])
    bad.metadata["when"] = datetime.date(2020, 1, 2)
    with pytest.raises(InputError, match=f"'when' of document '{bad.node_id}'"):
        index.insert_nodes([good, bad])
    assert added(index) == []


def test_a_copy_of_a_faiss_store_goes_its_own_way(folder, corpus):
    store = load(folder).vector_store
    twin = copy.deepcopy(store)
    (name,) = twin.add(nodes(corpus(), [70]))
    query = VectorStoreQuery(corpus()[70].tolist(), 1, filters=EVEN)
    assert twin.query(query).ids == [name] != store.query(query).ids
    assert (twin.client.ntotal, store.client.ntotal) == (61, 60)


def test_clearing_a_qdrant_stream_leaves_it_a_stream(open_empty, corpus):
    stream = meanbit.PendingSpace(24, scores="original", codec="rotated", min_rows=20, max_rows=20)
    store = open_empty("qdrant", stream)
    store.add(nodes(corpus(), range(5)))
    store.clear()
    store.add(nodes(corpus()))
    assert store.client.space(store.collection_name) is not None


def test_a_qdrant_query_makes_one_request(open_empty, fitted, corpus, monkeypatch):
    store = open_empty("qdrant", fitted("qdrant", "original", "cosine"))
    store.add(nodes(corpus()))
    query = VectorStoreQuery(corpus()[9].tolist())
    expected = store.query(query).ids
    monkeypatch.setattr(store.client._context, "refresh", 3600)
    store.client.space(store.collection_name)
    monkeypatch.setattr(store.client.unwrapped, "get_collection", None)
    assert store.query(query).ids == expected
