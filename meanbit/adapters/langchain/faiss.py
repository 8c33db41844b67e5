"""LangChain's FAISS store over an upgraded index."""

import json
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, Self

import faiss
import numpy as np
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import faiss as langchain_faiss
from langchain_community.vectorstores.utils import DistanceStrategy
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings

from meanbit.adapters.faiss.companions import (
    check_ids,
    check_source,
    read_rows,
    upgraded,
    write_rows,
)
from meanbit.adapters.faiss.documents import INDEX_SUFFIX, LANGCHAIN, saving_to
from meanbit.adapters.faiss.saving import read_index, save
from meanbit.adapters.frameworks.relevance import is_centred, score_scale
from meanbit.adapters.langchain.relevance import BoundedRelevance
from meanbit.core.errors import InputError


class FAISS(BoundedRelevance, langchain_faiss.FAISS):
    """Takes LangChain's arguments. A plain index is upgraded by `space=` or `scores=`.

    Adding under an id that exists replaces that document, and deleting never renumbers.
    """

    _loaded: Path | None = None

    def __init__(
        self,
        embedding_function: Any,
        index: Any,
        *args: Any,
        space: Any = None,
        scores: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedding_function, upgraded(index, space, scores), *args, **kwargs)
        check_ids(self.index, self.index_to_docstore_id)
        # LangChain compares with `score_threshold` by this, and not by the index's own metric.
        if self.index.metric_type == faiss.METRIC_INNER_PRODUCT:
            self.distance_strategy = DistanceStrategy.MAX_INNER_PRODUCT
        elif self.distance_strategy != DistanceStrategy.COSINE or is_centred(self._space()):
            self.distance_strategy = DistanceStrategy.EUCLIDEAN_DISTANCE
        self._numbers = {name: number for number, name in self.index_to_docstore_id.items()}

    @classmethod
    def _FAISS__from(  # behind every from_* method: fill first, so that there is a sample to fit
        cls,
        texts: Any,
        embeddings: Any,
        embedding: Any,
        space: Any = None,
        scores: Any = None,
        **kwargs: Any,
    ) -> Self:
        pairs = list(zip(texts, embeddings, strict=True))
        plain = langchain_faiss.FAISS.from_embeddings(pairs, embedding, **kwargs)
        return cls(
            embedding,
            plain.index,
            plain.docstore,
            plain.index_to_docstore_id,
            plain.override_relevance_score_fn,
            plain._normalize_L2,
            plain.distance_strategy,
            space=space,
            scores=scores,
        )

    def _FAISS__add(  # every way to add goes through this private method of the parent
        self,
        texts: Iterable[str],
        embeddings: Iterable[list[float]],
        metadatas: Iterable[dict[str, Any]] | None = None,
        ids: list[str] | None = None,
    ) -> list[str]:
        texts = list(texts)
        names = [each or str(uuid.uuid4()) for each in ids or [""] * len(texts)]
        described = list(metadatas or [{} for _ in texts])
        vectors = np.array(list(embeddings), np.float32)
        if not len(texts) == len(names) == len(described) == len(vectors):
            raise InputError("give one embedding, id and metadata for each text")
        if len(set(names)) < len(names):
            raise InputError("the ids hold a duplicate. Give each id once")
        documents = [
            Document(text, id=name, metadata=metadata)
            for text, name, metadata in zip(texts, names, described, strict=True)
        ]
        if documents:
            if self._normalize_L2:
                faiss.normalize_L2(vectors)
            self._put(dict(zip(names, documents, strict=True)), vectors)
        return names

    def _put(self, documents: dict[str, Document], vectors: Any) -> None:
        docstore: Any = self.docstore
        with self.index.lock:
            self.index.space.check(vectors)
            numbers = (self.index.next_id + np.arange(len(documents))).tolist()
            self.delete(list(documents))
            # A search in another thread must find the document of every vector.
            docstore.add(documents)
            self.index_to_docstore_id.update(zip(numbers, documents, strict=True))
            self._numbers.update(zip(documents, numbers, strict=True))
            self.index.upsert(vectors, numbers)

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool | None:
        """Delete these documents. Unknown ids are ignored."""
        if ids is None:
            raise InputError("give the ids of the documents to delete")
        with self.index.lock:
            gone = {name: self._numbers.pop(name) for name in ids if name in self._numbers}
            if gone:
                self.index.remove_ids(list(gone.values()))
                self.docstore.delete(list(gone))
            for number in gone.values():
                del self.index_to_docstore_id[number]
        return True

    def merge_from(self, target: langchain_faiss.FAISS) -> None:
        """Add the documents of a plain or upgraded store, which stays as it is."""
        names = target.index_to_docstore_id
        if shared := self._numbers.keys() & names.values():
            raise InputError(f"both stores hold the id {min(shared)!r}. Delete it from one")
        if names:
            vectors = target.index.reconstruct_batch(np.array(list(names)))
            self._put(dict(zip(names.values(), _documents(target), strict=True)), vectors)

    def save_local(self, folder_path: str, index_name: str = "index") -> None:
        """Write NAME.upgraded and NAME.documents.json. LangChain's own two files are untouched."""
        asked = _index_path(folder_path, index_name)
        with self.index.lock, saving_to(asked, self._loaded) as path:
            rows = {
                number: [name, document.page_content, document.metadata]
                for (number, name), document in zip(
                    self.index_to_docstore_id.items(), _documents(self), strict=True
                )
            }
            try:
                json.dumps([row[2] for row in rows.values()])
            except (TypeError, ValueError) as error:
                raise InputError(f"metadata is saved as JSON, and {error}. Convert it") from error
            write_rows(
                path.with_suffix(LANGCHAIN), rows, lambda: save(self.index, path, documents=True)
            )

    @classmethod
    def load_local(
        cls,
        folder_path: str,
        embeddings: Embeddings,
        index_name: str = "index",
        *,
        allow_dangerous_deserialization: bool = False,
        io_flags: int = 0,
        **kwargs: Any,
    ) -> Self:
        """Open NAME.upgraded. Until the first save, documents come from LangChain's pickle."""
        index_path = _index_path(folder_path, index_name)
        rows_path = index_path.with_suffix(LANGCHAIN)
        if not index_path.exists():
            raise InputError(
                f"there is no upgraded index at {index_path}. Run: meanbit migrate "
                f"{index_path.with_suffix('.faiss')} --scores original --to {index_path}"
            )
        index = read_index(index_path)
        rows = read_rows(rows_path, index)
        if rows is None:
            if not (source := index_path.with_suffix(".faiss")).exists():
                raise InputError(
                    f"the documents are in neither {rows_path} nor LangChain's own files. After a "
                    "refit, run meanbit cutover"
                )
            check_source(index, source)
            old = langchain_faiss.FAISS.load_local(
                str(source.parent),
                embeddings,
                index_name,
                allow_dangerous_deserialization=allow_dangerous_deserialization,
                io_flags=faiss.IO_FLAG_MMAP_IFC,
            )
            return cls(embeddings, index, old.docstore, old.index_to_docstore_id, **kwargs)
        documents = {n: Document(text, id=n, metadata=about) for n, text, about in rows.values()}
        names = {number: row[0] for number, row in rows.items()}
        store = cls(embeddings, index, InMemoryDocstore(documents), names, **kwargs)
        store._loaded = index_path.absolute()
        return store

    def to_plain(self) -> langchain_faiss.FAISS:
        """LangChain's own store, with these documents and their vectors in a flat index."""
        with self.index.lock:
            names = self.index_to_docstore_id
            flat = faiss.IndexFlat(self.index.d, self.index.metric_type)
            flat.add(self.index.reconstruct_batch(np.array(list(names), np.int64)))
            return langchain_faiss.FAISS(
                self.embedding_function,
                flat,
                InMemoryDocstore(dict(zip(names.values(), _documents(self), strict=True))),
                dict(enumerate(names.values())),
                self.override_relevance_score_fn,
                self._normalize_L2,
                self.distance_strategy,
            )

    def serialize_to_bytes(self) -> NoReturn:
        raise InputError("an upgraded index cannot be pickled. Call save_local")

    def _space(self) -> object:
        return self.index.space

    def _unbounded_relevance(self) -> Callable[[float], float]:
        if self.index.metric_type == faiss.METRIC_L2:
            return super()._unbounded_relevance()
        scale = score_scale(self._space())
        return lambda score: score / scale


def _index_path(folder: str, name: str) -> Path:
    return Path(folder).expanduser() / (name + INDEX_SUFFIX)


def _documents(store: Any) -> list[Document]:
    return [store.docstore.search(name) for name in store.index_to_docstore_id.values()]
