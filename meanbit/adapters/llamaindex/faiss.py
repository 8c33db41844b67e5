"""LlamaIndex's FAISS store over an upgraded index."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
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

from meanbit.adapters.faiss.companions import (
    check_ids,
    check_source,
    read_rows,
    upgraded,
    write_rows,
)
from meanbit.adapters.faiss.documents import INDEX_SUFFIX, LLAMAINDEX, replaced_by, saving_to
from meanbit.adapters.faiss.saving import is_stale, read_index, save
from meanbit.adapters.llamaindex.queries import mmr_settings, similarities
from meanbit.core.errors import InputError


class FaissVectorStore(llama_faiss.FaissVectorStore):
    """It also replaces LlamaIndex's FaissMapVectorStore, and adds filters, deletes and MMR.

    A plain index is upgraded by `space=` or `scores=`.
    """

    # For each id: the node's id, its document's id, and its metadata (None until it is known).
    _rows: dict[int, Any] = PrivateAttr(default_factory=dict)
    _numbers: dict[str, int] = PrivateAttr(default_factory=dict)
    _whole_list: tuple[object, object] = PrivateAttr((None, None))
    _loaded: Path | None = PrivateAttr(None)

    def __init__(self, faiss_index: Any, space: Any = None, scores: Any = None) -> None:
        super().__init__(upgraded(faiss_index, space, scores))
        self._hold({number: [str(number), None, None] for number in self.client.ids.tolist()})

    def _hold(self, rows: dict[int, Any]) -> None:
        check_ids(self.client, rows)
        self._rows = rows
        self._numbers = {row[0]: number for number, row in rows.items()}

    def learn_from(self, index: Any) -> None:
        """Take the documents and metadata of nodes that were stored before the upgrade.

        `index` is the VectorStoreIndex over this store. Call it once, then persist.
        """
        structure = index.index_struct
        for row in self._rows.values():
            if row[2] is None and row[0] in structure.nodes_dict:
                node = index.docstore.get_node(structure.nodes_dict.pop(row[0]))
                # LlamaIndex can delete only what it has listed under the node's own id.
                structure.nodes_dict[node.node_id] = node.node_id
                row[:] = _row(node)
        self._hold(self._rows)
        index.storage_context.index_store.add_index_struct(structure)

    def embedded_nodes(self, index: Any) -> list[BaseNode]:
        """The nodes of `index` with their vectors, to build an index over another store."""
        with self.client.lock:
            node_ids = index.index_struct.nodes_dict
            nodes: list[BaseNode] = index.docstore.get_nodes(
                [node_ids.get(row[0], row[0]) for row in self._rows.values()]
            )
            vectors = self.client.reconstruct_batch(np.array(list(self._rows), np.int64))
        for node, vector in zip(nodes, vectors, strict=True):
            node.embedding = vector.tolist()
        return nodes

    def _known_rows(self) -> dict[int, Any]:
        if any(row[2] is None for row in self._rows.values()):
            raise InputError(
                "LlamaIndex's own FAISS store kept no metadata, so filters and deletes would miss "
                "older nodes. Call vector_store.learn_from(index) once, then persist"
            )
        return self._rows

    def add(self, nodes: Sequence[BaseNode], **add_kwargs: Any) -> list[str]:
        latest = {node.node_id: node for node in nodes}
        if latest:
            vectors = self.client.space.check([node.get_embedding() for node in latest.values()])
            with self.client.lock:
                self._remove([self._numbers[name] for name in latest if name in self._numbers])
                numbers = (self.client.next_id + np.arange(len(latest))).tolist()
                self._rows.update(zip(numbers, map(_row, latest.values()), strict=True))
                self._numbers.update(zip(latest, numbers, strict=True))
                self.client.upsert(vectors, numbers)
        return [node.node_id for node in nodes]

    def _remove(self, numbers: list[int]) -> None:
        with self.client.lock:
            if numbers:
                self.client.remove_ids(numbers)
            for number in numbers:
                del self._numbers[self._rows.pop(number)[0]]

    def _matching(
        self, filters: MetadataFilters | None, node_ids: Any = None, doc_ids: Any = None
    ) -> list[int]:
        with self.client.lock:
            rows = self._known_rows()
            numbers = list(rows)
            if node_ids is not None:
                numbers = [self._numbers[name] for name in set(node_ids) if name in self._numbers]
            if doc_ids is not None:
                documents = set(doc_ids)
                numbers = [number for number in numbers if rows[number][1] in documents]
            passes = build_metadata_filter_fn(lambda name: rows[self._numbers[name]][2], filters)
            return [number for number in numbers if passes(rows[number][0])]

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
        self._remove(list(self._rows))

    def _lists_all(self, node_ids: list[str] | None) -> bool:
        """as_retriever sends every node's id with each query, and that is no filter."""
        if not node_ids:
            return True
        seen = (self.client.next_id, len(node_ids))
        if self._whole_list[0] is not node_ids or self._whole_list[1] != seen:
            with self.client.lock:
                known = {row[0] for row in self._rows.values() if row[2] is not None}
                older = len(self._rows) - len(known)
            # Older nodes go by numbers, so only their count can be compared.
            if not (len(node_ids) >= older if older else known.issubset(node_ids)):
                return False
            self._whole_list = (node_ids, seen)
        return True

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        index, vector = self.client, query.query_embedding or []
        node_ids = None if self._lists_all(query.node_ids) else query.node_ids
        filtered = query.filters is not None or query.doc_ids or node_ids
        allow = self._matching(query.filters, node_ids, query.doc_ids or None) if filtered else None
        diverse = query.mode == VectorStoreQueryMode.MMR
        weight, fetched = mmr_settings(query, kwargs) if diverse else (1, query.similarity_top_k)
        found, numbers = index.search(vector, fetched, allow=allow)
        hits = dict(zip(numbers[0].tolist(), found[0].tolist(), strict=True))
        rows = {n: row for n in hits if (row := self._rows.get(n)) is not None}
        chosen = list(rows)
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
        return VectorStoreQueryResult(similarities=scores, ids=[rows[n][0] for n in chosen])

    def persist(self, persist_path: str = DEFAULT_PERSIST_PATH, fs: Any = None) -> None:
        """Write NAME.upgraded and NAME.nodes beside `persist_path`, which is left as it is."""
        index, asked = self.client, _index_path(persist_path, fs)
        with index.lock, saving_to(asked, self._loaded) as path:
            # A context writes its other stores first. By then, a refusal would tear the folder.
            late = is_stale(index, path) and _written_since(
                asked.with_name(INDEX_STORE_FNAME), path
            )
            write_rows(
                path.with_suffix(LLAMAINDEX),
                self._rows,
                lambda: save(index, path, documents=True, overwrite=late),
            )
        if late:
            raise InputError(
                f"{path} was saved by another writer after this store was loaded. LlamaIndex had "
                "already overwritten that writer's documents, so this save went through and "
                "replaced its changes. Repeat them, and let only one process persist"
            )

    @classmethod
    def from_persist_path(cls, persist_path: str, fs: Any = None) -> Self:
        index_path = _index_path(persist_path, fs)
        if not index_path.exists():
            raise InputError(
                f"there is no upgraded index at {index_path}. Run: meanbit migrate "
                f"{persist_path} --scores original --to {index_path}"
            )
        store = cls(read_index(index_path))
        store._loaded = index_path.absolute()
        if (rows := read_rows(index_path.with_suffix(LLAMAINDEX), store.client)) is not None:
            store._hold(rows)
            _check_listed(index_path, set(store._numbers))
            return store
        check_source(store.client, Path(persist_path))
        if (id_map := index_path.with_name("id_map.json")).exists():
            names = json.loads(id_map.read_bytes())["faiss_id_to_node_id_map"]
            store._hold({int(number): [name, None, None] for number, name in names.items()})
        return store


def _row(node: BaseNode) -> list[Any]:
    return [node.node_id, node.ref_doc_id, dict(node.metadata)]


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


def _index_path(persist_path: str, fs: Any) -> Path:
    if fs is not None and "file" not in fs.protocol:
        raise InputError("an upgraded index is mapped from disk, so it needs a local folder")
    return Path(persist_path).with_suffix(INDEX_SUFFIX)
