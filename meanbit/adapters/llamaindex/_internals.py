"""The private members of LlamaIndex's classes that ours use, and two hooks that it lacks.

Neither hook changes what another vector store does.
"""

import inspect
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.indices import MultiModalVectorStoreIndex
from llama_index.core.indices.multi_modal import MultiModalVectorIndexRetriever
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.vector_stores.simple import NAMESPACE_SEP

from meanbit.adapters.frameworks.internals import check_members

USED = {
    "ChromaVectorStore": ("_collection",),
    "QdrantVectorStore": (
        "_aclient",
        "_acollection_exists",
        "_adetect_vector_format",
        "_build_query_filter",
        "_client",
        "_collection_exists",
        "_ensure_async_client",
        "_generate_shard_key_selector",
        "_legacy_vector_format",
    ),
    "VectorIndexRetriever": ("_node_ids",),
    "MultiModalVectorIndexRetriever": ("_node_ids",),
}

check = partial(check_members, used=USED)


class EveryNode(list[str]):
    """The ids that `as_retriever` lists. By value, they cannot be told from a caller's filter."""

    now: dict[str, str]
    """The index's own table, which goes on growing."""


def mark_every_node() -> None:
    def marking(make: Any) -> Any:
        @wraps(make)
        def as_retriever(index: Any, **kwargs: Any) -> Any:
            retriever = make(index, **kwargs)
            retriever._node_ids = EveryNode(retriever._node_ids or ())
            retriever._node_ids.now = index.index_struct.nodes_dict
            return retriever

        return as_retriever

    check(VectorIndexRetriever)
    check(MultiModalVectorIndexRetriever)
    for kind in (VectorStoreIndex, MultiModalVectorStoreIndex):
        kind.as_retriever = marking(kind.as_retriever)  # type: ignore[method-assign]


def ask_before_persisting(kind: Any) -> None:
    """A context overwrites its documents before it calls a vector store, too late to refuse."""
    unasked = StorageContext.persist

    @wraps(unasked)
    def persist(context: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(unasked).bind(context, *args, **kwargs)
        call.apply_defaults()
        folder, name, fs = map(call.arguments.get, ("persist_dir", "vector_store_fname", "fs"))
        with ExitStack() as turns:
            for prefix, store in context.vector_stores.items():
                if isinstance(store, kind):
                    path = Path(str(folder), f"{prefix}{NAMESPACE_SEP}{name}")
                    turns.enter_context(store._saving(path, fs))
            unasked(context, *args, **kwargs)

    StorageContext.persist = persist  # type: ignore[method-assign,assignment]
