"""LlamaIndex's FAISS store over an upgraded index."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import faiss
from llama_index.core.data_structs import IndexDict
from llama_index.core.indices.query.embedding_utils import get_top_k_mmr_embeddings
from llama_index.core.schema import BaseNode
from llama_index.core.storage.index_store import SimpleIndexStore
from llama_index.core.vector_stores.types import (
    DEFAULT_PERSIST_DIR,
    MetadataFilters,
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)
from llama_index.core.vector_stores.utils import build_metadata_filter_fn
from llama_index.vector_stores import faiss as llama_faiss
from llama_index.vector_stores.faiss.base import DEFAULT_PERSIST_PATH
from pydantic import PrivateAttr

from meanbit.adapters.faiss.stored.documents import ID_MAP, LLAMAINDEX, beside
from meanbit.adapters.frameworks.labelled import LabelledIndex, saved_plainly
from meanbit.adapters.frameworks.rows import written_since
from meanbit.adapters.frameworks.sources import is_not_upgraded_yet
from meanbit.adapters.frameworks.values import check_metadata
from meanbit.adapters.llamaindex import _internals
from meanbit.adapters.llamaindex.queries import mmr_settings, similarities
from meanbit.core.errors import InputError

_INDEX_STORE_START = b'{"index_store/data"'


class FaissVectorStore(llama_faiss.FaissVectorStore):
    """It also replaces LlamaIndex's FaissMapVectorStore, and adds filters, deletes and MMR.

    A plain index is upgraded by `space=` or `scores=`. Without either, a plain index or folder
    gives LlamaIndex's own store, so this class can be deployed before the data is upgraded.
    """

    _held: LabelledIndex = PrivateAttr()
    # Each node's document and metadata. Nodes from before the upgrade have none until learnt.
    _details: dict[str, tuple[str | None, Any]] = PrivateAttr(default_factory=dict)

    def __new__(cls, faiss_index: Any = None, space: Any = None, scores: Any = None) -> Any:
        if not LabelledIndex.is_plain(faiss_index, space, scores):
            return super().__new__(cls)
        mapped = isinstance(faiss_index, faiss.IndexIDMap | faiss.IndexIDMap2)
        return (llama_faiss.FaissMapVectorStore if mapped else llama_faiss.FaissVectorStore)(
            faiss_index
        )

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
        details, numbers = self._details, self._held.numbers
        with self.client.lock:
            names = set(numbers) if node_ids is None else numbers.keys() & node_ids
            # The plain store names its nodes by their numbers, unless it had a map of ids.
            if len(details) < len(numbers) and (
                filters is not None
                or doc_ids is not None
                or any(name == str(numbers[name]) for name in numbers.keys() - details.keys())
            ):
                raise InputError(
                    "LlamaIndex's own FAISS store kept no metadata, so filters and deletes would "
                    "miss older nodes. Call vector_store.learn_from(index) once, then persist"
                )
            if doc_ids is not None:
                documents = set(doc_ids)
                names = {name for name in names if details[name][0] in documents}
            return list(filter(build_metadata_filter_fn(lambda n: details[n][1], filters), names))

    def delete(self, ref_doc_id: str, **delete_kwargs: Any) -> None:
        """Remove a document's nodes or, as FaissMapVectorStore does, the node with this id."""
        number = self._held.numbers.get(ref_doc_id)
        own = [] if number is None or str(number) == ref_doc_id else [ref_doc_id]
        if own and ref_doc_id not in self._details:
            self._remove(own)
        else:
            self._remove([*own, *self._matching(None, doc_ids=[ref_doc_id])])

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

    def _allowed(self, query: VectorStoreQuery) -> list[int] | None:
        numbers, node_ids, listed = self._held.numbers, query.node_ids or None, None
        if isinstance(query.node_ids, _internals.EveryNode):
            # It is a filter only where several indexes share this store.
            node_ids, listed = None, query.node_ids.now
        filtered = query.filters is not None or query.doc_ids or node_ids
        if not filtered and (listed is None or len(listed) >= len(numbers)):
            return None
        with self.client.lock:
            names = (
                self._matching(query.filters, node_ids, query.doc_ids or None)
                if filtered
                else numbers
            )
            return [numbers[name] for name in names if listed is None or name in listed]

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        index, vector, allow = self.client, query.query_embedding or [], self._allowed(query)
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

    def _saving(self, persist_path: Path, fs: Any) -> AbstractContextManager[Path]:
        return self._held.saving(_local(persist_path, fs))

    def persist(self, persist_path: str = DEFAULT_PERSIST_PATH, fs: Any = None) -> None:
        """Write NAME.upgraded and NAME.nodes beside `persist_path`, which is left as it is."""
        details = self._details
        self._held.save(_local(persist_path, fs), lambda n: [n, *details.get(n, (None, None))])

    @classmethod
    def from_persist_dir(
        cls, persist_dir: str = DEFAULT_PERSIST_DIR, fs: Any = None, *, check_source: bool = True
    ) -> Self:
        path = Path(persist_dir, Path(DEFAULT_PERSIST_PATH).name)
        return cls.from_persist_path(str(path), fs, check_source=check_source)

    @classmethod
    def from_persist_path(
        cls, persist_path: str, fs: Any = None, *, check_source: bool = True
    ) -> Self:
        """`check_source=False` opens it even after a rollback, or a later plain save."""
        asked = _local(persist_path, fs)
        if check_source and is_not_upgraded_yet(asked):
            mapped = asked.with_name(ID_MAP).exists()
            kind: Any = llama_faiss.FaissMapVectorStore if mapped else llama_faiss.FaissVectorStore
            plain: Self = kind.from_persist_path(persist_path, fs)
            return plain
        held, rows, path, source = LabelledIndex.load(asked, LLAMAINDEX, check_source)
        store = cls(held)
        if rows is not None:
            held.label({number: row[0] for number, row in rows.items()})
            store._details = {
                name: (doc, about) for name, doc, about in rows.values() if about is not None
            }
            if check_source and _lists_other_nodes(source, path, set(held.numbers)):
                raise saved_plainly(source, path, LLAMAINDEX)
        elif (id_map := source.with_name(ID_MAP)).exists():
            names = json.loads(id_map.read_bytes())["faiss_id_to_node_id_map"]
            held.label({int(number): name for number, name in names.items()})
        return store


def _details(node: BaseNode) -> tuple[str | None, Any]:
    check_metadata(node.node_id, node.metadata)
    check_metadata(node.node_id, node.metadata, json.dumps)  # as LlamaIndex's docstore saves it
    return node.ref_doc_id, dict(node.metadata)


def _is_index_store(file: Path) -> bool:
    with file.open("rb") as content:
        return content.read(len(_INDEX_STORE_START)) == _INDEX_STORE_START


def _lists_other_nodes(source: Path, index: Path, names: set[str]) -> bool:
    """A plain rebuild can give the same vectors, and show only in LlamaIndex's index store."""
    files = filter(Path.is_file, source.parent.iterdir() if source.exists() else ())
    stores = [SimpleIndexStore.from_persist_path(str(f)) for f in filter(_is_index_store, files)]
    structures = [each for store in stores for each in store.index_structs()]
    tables = [each.nodes_dict for each in structures if isinstance(each, IndexDict)]
    if not tables or not (unlisted := names.difference(*tables)):
        return False
    # Other kinds of index leave nodes unlisted too, so it takes a sign of the plain class.
    renumbered = any(not unlisted.isdisjoint(table.values()) for table in tables)
    return renumbered or written_since(source, beside(index, LLAMAINDEX))


def _local(persist_path: str | Path, fs: Any) -> Path:
    if fs is not None and "file" not in fs.protocol:
        raise InputError("an upgraded index is mapped from disk, so it needs a local folder")
    return Path(persist_path)


_internals.mark_every_node()
_internals.ask_before_persisting(FaissVectorStore)
