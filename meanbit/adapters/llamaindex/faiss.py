"""LlamaIndex's FAISS store over an upgraded index."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import faiss
from llama_index.core.data_structs import IndexDict
from llama_index.core.indices.query.embedding_utils import get_top_k_mmr_embeddings
from llama_index.core.schema import BaseNode
from llama_index.core.storage.index_store import SimpleIndexStore
from llama_index.core.storage.index_store.types import DEFAULT_PERSIST_FNAME as INDEX_STORE_FNAME
from llama_index.core.vector_stores.types import (
    MetadataFilters,
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)
from llama_index.core.vector_stores.utils import build_metadata_filter_fn
from llama_index.vector_stores import faiss as llama_faiss
from llama_index.vector_stores.faiss.base import DEFAULT_PERSIST_PATH
from pydantic import PrivateAttr

from meanbit.adapters.faiss.documents import INDEX_SUFFIX, LLAMAINDEX, replaced_by
from meanbit.adapters.faiss.saving import is_stale
from meanbit.adapters.frameworks.labelled import LabelledIndex
from meanbit.adapters.llamaindex.queries import mmr_settings, similarities
from meanbit.core.errors import InputError


class FaissVectorStore(llama_faiss.FaissVectorStore):
    """It also replaces LlamaIndex's FaissMapVectorStore, and adds filters, deletes and MMR.

    A plain index is upgraded by `space=` or `scores=`.
    """

    _held: LabelledIndex = PrivateAttr()
    # Each node's document and metadata. Nodes from before the upgrade have none until learnt.
    _details: dict[str, tuple[str | None, Any]] = PrivateAttr(default_factory=dict)
    _whole_list: tuple[object, object] = PrivateAttr((None, None))

    def __init__(self, faiss_index: Any, space: Any = None, scores: Any = None) -> None:
        held = faiss_index
        if not isinstance(held, LabelledIndex):
            held = LabelledIndex(faiss_index, LLAMAINDEX, space, scores)
        super().__init__(held.index)
        held.label({number: str(number) for number in held.index.ids.tolist()})
        self._held = held

    def learn_from(self, index: Any) -> None:
        """Take the documents and metadata of nodes that were stored before the upgrade.

        `index` is the VectorStoreIndex over this store. Call it once, then persist.
        """
        structure, names = index.index_struct, self._held.names
        with self.client.lock:
            for number, name in names.items():
                if name not in self._details and name in structure.nodes_dict:
                    node = index.docstore.get_node(structure.nodes_dict.pop(name))
                    # LlamaIndex can delete only what it has listed under the node's own id.
                    names[number] = structure.nodes_dict[node.node_id] = node.node_id
                    self._details[node.node_id] = _details(node)
            self._held.label(names)
        index.storage_context.index_store.add_index_struct(structure)

    def embedded_nodes(self, index: Any) -> list[BaseNode]:
        """The nodes of `index` with their vectors, to build an index over another store."""
        with self.client.lock:
            node_ids = index.index_struct.nodes_dict
            names = [node_ids.get(name, name) for name in self._held.names.values()]
            nodes: list[BaseNode] = index.docstore.get_nodes(names)
            for node, vector in zip(nodes, self._held.vectors(), strict=True):
                node.embedding = vector.tolist()
        return nodes

    def add(self, nodes: Sequence[BaseNode], **add_kwargs: Any) -> list[str]:
        if latest := {node.node_id: node for node in nodes}:
            vectors = self.client.space.check([node.get_embedding() for node in latest.values()])
            details = {name: _details(node) for name, node in latest.items()}
            with self.client.lock:
                self._held.put(list(latest), vectors)
                self._details.update(details)
        return [node.node_id for node in nodes]

    def _remove(self, names: list[str]) -> None:
        with self.client.lock:
            for name in self._held.remove(names):
                self._details.pop(name, None)

    def _matching(
        self, filters: MetadataFilters | None, node_ids: Any = None, doc_ids: Any = None
    ) -> list[str]:
        details = self._details
        with self.client.lock:
            if len(details) < len(self._held.names):
                raise InputError(
                    "LlamaIndex's own FAISS store kept no metadata, so filters and deletes would "
                    "miss older nodes. Call vector_store.learn_from(index) once, then persist"
                )
            names = details.keys() if node_ids is None else details.keys() & node_ids
            if doc_ids is not None:
                documents = set(doc_ids)
                names = {name for name in names if details[name][0] in documents}
            return list(filter(build_metadata_filter_fn(lambda n: details[n][1], filters), names))

    def delete(self, ref_doc_id: str, **delete_kwargs: Any) -> None:
        self._remove(self._matching(None, doc_ids=[ref_doc_id]))

    def delete_nodes(
        self,
        node_ids: list[str] | None = None,
        filters: MetadataFilters | None = None,
        **delete_kwargs: Any,
    ) -> None:
        if node_ids is None and filters is None:
            raise InputError("give node_ids or filters. To remove every node, call clear")
        self._remove(self._matching(filters, node_ids))

    def clear(self) -> None:
        self._remove(list(self._held.numbers))

    def _lists_all(self, node_ids: list[str] | None) -> bool:
        """as_retriever sends every node's id with each query, and that is no filter."""
        if not node_ids:
            return True
        seen = (self.client.next_id, len(node_ids))
        if self._whole_list[0] is not node_ids or self._whole_list[1] != seen:
            with self.client.lock:
                known = set(self._details)
                older = len(self._held.names) - len(known)
            # Older nodes go by numbers, so only their count can be compared.
            if not (len(node_ids) >= older if older else known.issubset(node_ids)):
                return False
            self._whole_list = (node_ids, seen)
        return True

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        index, vector = self.client, query.query_embedding or []
        node_ids = None if self._lists_all(query.node_ids) else query.node_ids
        filtered = query.filters is not None or query.doc_ids or node_ids
        allow = None
        if filtered:
            with index.lock:
                matching = self._matching(query.filters, node_ids, query.doc_ids or None)
                allow = list(map(self._held.numbers.__getitem__, matching))
        diverse = query.mode == VectorStoreQueryMode.MMR
        weight, fetched = mmr_settings(query, kwargs) if diverse else (1, query.similarity_top_k)
        found, numbers = index.search(vector, fetched, allow=allow)
        hits = dict(zip(numbers[0].tolist(), found[0].tolist(), strict=True))
        name_of = self._held.names.get
        names = {number: name for number in hits if (name := name_of(number)) is not None}
        chosen = list(names)
        if diverse and chosen:
            chosen = get_top_k_mmr_embeddings(
                vector,
                index.reconstruct_batch(chosen).tolist(),
                similarity_top_k=query.similarity_top_k,
                embedding_ids=chosen,
                mmr_threshold=weight,
            )[1]
        metric = "euclid" if index.metric_type == faiss.METRIC_L2 else index.space.metric
        scores = similarities(map(hits.__getitem__, chosen), metric, index.space, vector)
        return VectorStoreQueryResult(similarities=scores, ids=[names[n] for n in chosen])

    def persist(self, persist_path: str = DEFAULT_PERSIST_PATH, fs: Any = None) -> None:
        """Write NAME.upgraded and NAME.nodes beside `persist_path`, which is left as it is."""
        asked = _plain_path(persist_path, fs)
        with self._held.saving(asked) as path:
            # A context writes its other stores first. By then, a refusal would tear the folder.
            late = is_stale(self.client, path) and _written_since(
                asked.with_name(INDEX_STORE_FNAME), path
            )
            self._held.save(path, lambda name: [name, *self._details.get(name, (None, None))], late)
        if late:
            raise InputError(
                f"{path} was saved by another writer after this store was loaded. LlamaIndex had "
                "already overwritten that writer's documents, so this save went through and "
                "replaced its changes. Repeat them, and let only one process persist"
            )

    @classmethod
    def from_persist_path(cls, persist_path: str, fs: Any = None) -> Self:
        plain = _plain_path(persist_path, fs)
        held, rows = LabelledIndex.load(plain, LLAMAINDEX)
        store = cls(held)
        if rows is not None:
            held.label({number: row[0] for number, row in rows.items()})
            store._details = {
                name: (doc, about) for name, doc, about in rows.values() if about is not None
            }
            _check_listed(plain.with_suffix(INDEX_SUFFIX), set(held.numbers))
        elif (id_map := plain.with_name("id_map.json")).exists():
            names = json.loads(id_map.read_bytes())["faiss_id_to_node_id_map"]
            held.label({int(number): name for number, name in names.items()})
        return store


def _details(node: BaseNode) -> tuple[str | None, Any]:
    return node.ref_doc_id, dict(node.metadata)


def _written_since(file: Path, other: Path) -> bool:
    return file.exists() and other.exists() and file.stat().st_mtime_ns >= other.stat().st_mtime_ns


def _check_listed(index_path: Path, names: set[str]) -> None:
    """Refuse nodes that a later save of the plain store took out of LlamaIndex's index store.

    Comparing vectors cannot tell: a saved index rightly differs from its source.
    """
    source = [*replaced_by(index_path), index_path][0].with_suffix(".json")
    if not (source.exists() and (listing := source.with_name(INDEX_STORE_FNAME)).exists()):
        return
    structures = SimpleIndexStore.from_persist_path(str(listing)).index_structs()
    tables = [each.nodes_dict for each in structures if isinstance(each, IndexDict)]
    if not tables or not (unlisted := names.difference(*tables)):
        return
    # Other kinds of index leave nodes unlisted too, so it takes a sign of the plain class.
    renumbered = any(not unlisted.isdisjoint(table.values()) for table in tables)
    if renumbered or _written_since(source, index_path.with_suffix(LLAMAINDEX)):
        raise InputError(
            f"{source} has changed since it was migrated, and {listing.name} no longer fits "
            f"{index_path}. Load it with LlamaIndex's own class, or migrate it again after "
            f"moving {index_path.with_suffix(LLAMAINDEX).name} and {index_path.name}* away"
        )


def _plain_path(persist_path: str, fs: Any) -> Path:
    if fs is not None and "file" not in fs.protocol:
        raise InputError("an upgraded index is mapped from disk, so it needs a local folder")
    return Path(persist_path)
