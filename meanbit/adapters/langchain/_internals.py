"""The private members of LangChain's classes that ours call or override."""

from functools import partial

from meanbit.adapters.frameworks.internals import check_members

_RELEVANCE = "_select_relevance_score_fn"
USED = {
    "FAISS": (_RELEVANCE, "_FAISS__add", "_FAISS__from", "_normalize_L2"),
    "Chroma": (
        _RELEVANCE,
        "_chroma_collection",
        "_client",
        "_collection",
        "_euclidean_relevance_score_fn",
    ),
    "QdrantVectorStore": (_RELEVANCE, "_document_from_point", "_generate_batches"),
}

check = partial(check_members, used=USED)
