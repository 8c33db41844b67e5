import uuid
import warnings

import numpy as np
import pytest
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import FAISS as PlainFAISS
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests
from qdrant_client import models

import meanbit
from meanbit.adapters.langchain import FAISS, Chroma, QdrantVectorStore
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, rollback, tune

BACKENDS = ["qdrant", "chroma", "faiss"]
TEXTS = [str(row) for row in range(60)]
METADATA = [{"side": row % 2} for row in range(60)]


class Rows(Embeddings):
    def __init__(self, vectors):
        self.vectors = vectors

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]

    def embed_query(self, text):
        return self.vectors[int(text) if text.isdigit() else 0].tolist()


@pytest.fixture
def open_empty(empty):
    def make(backend, space, embeddings):
        client, name = empty(backend, space)
        if backend == "faiss":
            return FAISS(embeddings, client, InMemoryDocstore(), {})
        if backend == "chroma":
            return Chroma(name, embeddings, client=client)
        distance = models.Distance(space.metric.capitalize())
        return QdrantVectorStore(client, name, embeddings, distance=distance, point_metadata=False)

    return make


class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture(params=BACKENDS)
    def vectorstore(self, request, open_empty, suite_spaces):
        return open_empty(request.param, suite_spaces[request.param], self.get_embeddings())


@pytest.fixture(scope="module")
def suite_spaces():
    embeddings = VectorStoreIntegrationTests.get_embeddings()
    sample = embeddings.embed_documents([str(row) for row in range(200)])
    allocated = meanbit.fit(sample, scores="original")
    rotated = meanbit.fit(sample, scores="original", codec="rotated")
    return {"qdrant": rotated, "chroma": allocated, "faiss": allocated}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("scores", "metric", "length"),
    [
        ("centred", "cosine", 1),
        ("centred", "euclid", 1),
        ("original", "cosine", 1),
        ("original", "dot", 500),
        ("original", "euclid", 500),
    ],
)
def test_relevance_is_in_range_and_in_order(
    open_empty, fitted, corpus, backend, scores, metric, length
):
    space, vectors = fitted(backend, scores, metric, length), corpus(length)
    store = open_empty(backend, space, Rows(vectors))
    store.add_texts(TEXTS)
    exact = space.score(vectors[7], vectors[:60])[0]
    assert scores == "original" or exact.min() < (0 if metric == "cosine" else -2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hits = store.similarity_search_with_relevance_scores("7", k=60)
    assert [int(each.page_content) for each, _ in hits] == np.argsort(-exact).tolist()
    relevance = np.array([score for _, score in hits])
    assert (np.diff([1, *relevance, 0]) < 0).all()
    retriever = store.as_retriever(
        search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.99}
    )
    assert [each.page_content for each in retriever.invoke("7")] == ["7"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_filter_mmr_and_delete(open_empty, fitted, corpus, backend, scores):
    vectors = corpus().copy()
    vectors[9] = vectors[7] + 1e-3 * vectors[9]
    space = fitted(backend, scores, "cosine")
    store = open_empty(backend, space, Rows(vectors))
    store.add_texts(TEXTS, METADATA, ids=[f"doc-{text}" for text in TEXTS])
    match = models.FieldCondition(key="metadata.side", match=models.MatchValue(value=0))
    even = models.Filter(must=[match]) if backend == "qdrant" else {"side": 0}
    best = 2 * np.argsort(-space.score(vectors[7], vectors[:60:2])[0])[:3]
    assert [d.id for d in store.similarity_search("7", 3, filter=even)] == [
        f"doc-{b}" for b in best
    ]

    # langchain-qdrant passes lambda_mult on as the diversity, which is its opposite.
    weight = 0.8 if backend == "qdrant" else 0.2
    diverse = store.max_marginal_relevance_search("7", k=3, lambda_mult=weight)
    assert len({each.id for each in diverse} & {"doc-7", "doc-9"}) == 1
    store.delete(["doc-7", "doc-3"])
    assert [store.similarity_search(text, 1)[0].id for text in ("7", "40")] == ["doc-9", "doc-40"]


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_a_saved_faiss_store_is_migrated_changed_and_saved(corpus, tmp_path, scores):
    embeddings, folder = Rows(corpus()), str(tmp_path)
    plain = PlainFAISS.from_texts(TEXTS, embeddings, METADATA, ids=TEXTS)
    plain.save_local(folder)
    with pytest.raises(ValueError, match="allow_dangerous_deserialization"):
        FAISS.load_local(folder, embeddings)
    migrate(tmp_path / "index.faiss", scores=scores, to=str(tmp_path / "index.upgraded"))
    store = FAISS.load_local(folder, embeddings, allow_dangerous_deserialization=True)
    if scores == "original":
        old, new = (s.similarity_search_with_relevance_scores("99", 60)[:9] for s in (plain, store))
        assert [d for d, _ in new] == [d for d, _ in old]
        np.testing.assert_allclose([r for _, r in new], [r for _, r in old], atol=1e-5)
    store.delete(["0", "1"])
    store.add_documents([Document("70", id="new", metadata={"side": 5})])
    store.merge_from(PlainFAISS.from_texts(["80"], embeddings, ids=["merged"]))
    store.save_local(folder)

    again = FAISS.load_local(folder, embeddings)
    found = [again.similarity_search(text, 1)[0] for text in ("30", "70", "80")]
    assert [each.id for each in found] == ["30", "new", "merged"]
    assert (found[1].metadata, again.index.ntotal) == ({"side": 5}, 60)


def test_a_plain_store_that_changed_before_the_cut_over_stays_live(corpus, tmp_path):
    plain = PlainFAISS.from_texts(TEXTS, Rows(corpus()), ids=TEXTS)
    plain.save_local(str(tmp_path))
    migrate(tmp_path / "index.faiss", scores="original", to=str(tmp_path / "index.upgraded"))
    plain.delete(["3", "59"])
    plain.add_texts(["70", "59"])
    plain.save_local(str(tmp_path))
    store = FAISS.load_local(str(tmp_path), Rows(corpus()), allow_dangerous_deserialization=True)
    assert store.index_to_docstore_id == plain.index_to_docstore_id
    assert store.similarity_search("70", 1)[0].page_content == "70"


@pytest.fixture
def saved(corpus, tmp_path):
    """A plain store, and its upgrade, which has been cut over, changed and saved."""
    plain = PlainFAISS.from_texts(TEXTS, Rows(corpus()), ids=TEXTS)
    plain.save_local(str(tmp_path))
    migrate(tmp_path / "index.faiss", scores="original", to=tmp_path / "index.upgraded")
    cutover(tmp_path / "index.faiss")
    store = FAISS.load_local(str(tmp_path), Rows(corpus()), allow_dangerous_deserialization=True)
    store.delete(["0"])
    store.add_texts(["70"], ids=["70"])
    store.save_local(str(tmp_path))
    return plain, store


def assert_paired(store):
    texts = [*TEXTS[10:], "70"]
    assert [store.similarity_search(text, 1)[0].id for text in texts] == texts


def test_late_writes_never_move_vectors_under_saved_documents(saved, corpus, tmp_path):
    plain, _ = saved
    plain.delete(["55"])
    plain.add_texts(["80"], ids=["55"])
    plain.save_local(str(tmp_path))
    with pytest.raises(InputError, match="carries only vectors"):
        cutover(tmp_path / "index.faiss")
    assert cutover(tmp_path / "index.faiss", changes="discard").ok
    assert_paired(FAISS.load_local(str(tmp_path), Rows(corpus())))


def test_the_way_back_that_rollback_names_gives_a_plain_store(saved, corpus, tmp_path):
    assert "to_plain()" in rollback(tmp_path / "index.faiss").notices[0]
    FAISS.load_local(str(tmp_path), Rows(corpus()), check_source=False).to_plain().save_local(
        str(tmp_path)
    )
    assert_paired(
        PlainFAISS.load_local(str(tmp_path), Rows(corpus()), allow_dangerous_deserialization=True)
    )


def test_a_refit_takes_the_documents_along(saved, corpus, tmp_path):
    source, to = tmp_path / "index.upgraded", tmp_path / "refit.upgraded"
    migrate(source, scores="original", to=to)
    with pytest.raises(InputError, match="meanbit cutover"):
        FAISS.load_local(str(tmp_path), Rows(corpus()), "refit")
    assert "index_name='refit'" in cutover(source, to=to).notices[0]
    assert_paired(FAISS.load_local(str(tmp_path), Rows(corpus()), "refit"))


@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_after_refits_the_old_save_line_saves_what_was_loaded(saved, corpus, tmp_path, folder):
    source, home = tmp_path / "index.upgraded", tmp_path / folder
    for name, text in (("second", "80"), ("third", "81")):
        to = home / f"{name}.upgraded"
        migrate(source, scores="original", to=to)
        cutover(source, to=to)
        store, source = FAISS.load_local(str(home), Rows(corpus()), name), to
        store.add_texts([text], ids=[text])
        store.save_local(str(tmp_path))
    assert len(FAISS.load_local(str(home), Rows(corpus()), "third").get_by_ids(["80", "81"])) == 2
    with pytest.raises(InputError, match=r"second\.upgraded has taken over"):
        FAISS.load_local(str(tmp_path), Rows(corpus()))

    store.save_local(str(tmp_path / "backup"))
    assert FAISS.load_local(str(tmp_path / "backup"), Rows(corpus())).get_by_ids(["81"])


def test_a_tuning_is_no_conflict_but_changed_metadata_is(saved, corpus, tmp_path):
    store, other = saved[1], FAISS.load_local(str(tmp_path), Rows(corpus()))
    tune(tmp_path / "index.upgraded")
    store.docstore.search("70").metadata["seen"] = True
    store.save_local(str(tmp_path))
    with pytest.raises(InputError, match="changed since"):
        other.save_local(str(tmp_path))
    assert FAISS.load_local(str(tmp_path), Rows(corpus())).get_by_ids(["70"])[0].metadata["seen"]


def test_qdrant_takes_uuids_and_filters_as_langchain_does(open_empty, fitted, corpus):
    store = open_empty("qdrant", fitted("qdrant", "original", "cosine"), Rows(corpus()))
    ids = [uuid.uuid4() for _ in TEXTS]
    store.add_texts(TEXTS, METADATA, ids=ids)
    store.delete([ids[1]])
    even = models.FieldCondition(key="metadata.side", match=models.MatchValue(value=0))
    store.delete(models.Filter(must=[even]))
    assert {each.id for each in store.similarity_search("7", 99)} == set(map(str, ids[3::2]))


def test_faiss_from_texts_is_plain_unless_told_the_scores(corpus):
    assert type(FAISS.from_texts(TEXTS, Rows(corpus()))) is PlainFAISS
    store = FAISS.from_texts([str(row) for row in range(200)], Rows(corpus()), scores="centred")
    assert isinstance(store.index.space, meanbit.Space)
    assert store.similarity_search("12", 1)[0].page_content == "12"


def test_resetting_a_chroma_collection_keeps_its_space(open_empty, fitted, corpus):
    space = fitted("chroma", "centred", "cosine")
    store = open_empty("chroma", space, Rows(corpus()))
    store.add_texts(TEXTS)
    store.reset_collection()
    assert (store._collection.count(), store._collection.space) == (0, space)


def test_resetting_a_chroma_stream_leaves_it_a_stream(open_empty, corpus):
    stream = meanbit.PendingSpace(24, scores="original", min_rows=20, max_rows=20)
    store = open_empty("chroma", stream, Rows(corpus()))
    store.add_texts(TEXTS[:5])
    store.reset_collection()
    store.add_texts(TEXTS)
    assert store._collection.space is not None
