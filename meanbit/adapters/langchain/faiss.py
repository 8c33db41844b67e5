"""LangChain's FAISS store over an upgraded index."""

import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from langchain_community.docstore.in_memory import InMemoryDocstore
from langchain_community.vectorstores import faiss as langchain_faiss
from langchain_community.vectorstores.utils import DistanceStrategy
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings

from meanbit.adapters.faiss.stored.documents import LANGCHAIN, documents_of
from meanbit.adapters.frameworks.labelled import LabelledIndex
from meanbit.adapters.frameworks.relevance import is_centred, score_scale
from meanbit.adapters.frameworks.sources import is_not_upgraded_yet, live_after_rollback
from meanbit.adapters.frameworks.values import check_metadata
from meanbit.adapters.langchain import _internals
from meanbit.adapters.langchain.relevance import BoundedRelevance
from meanbit.core.errors import InputError

_internals.check(langchain_faiss.FAISS)


class FAISS(BoundedRelevance, langchain_faiss.FAISS):
    """Takes LangChain's arguments. A plain index is upgraded by `space=` or `scores=`.

    Without either, a plain index or folder gives LangChain's own store, so this class can be
    deployed before the data is upgraded.

    Adding under an id that exists replaces that document, and deleting never renumbers.
    """

    def __new__(
        cls, embedding_function: Any = None, index: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if LabelledIndex.is_plain(index, kwargs.pop("space", None), kwargs.pop("scores", None)):
            return langchain_faiss.FAISS(embedding_function, index, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        embedding_function: Any,
        index: Any,
        *args: Any,
        space: Any = None,
        scores: Any = None,
        **kwargs: Any,
    ) -> None:
        held = (
            index
            if isinstance(index, LabelledIndex)
            else LabelledIndex(index, LANGCHAIN, space, scores)
        )
        super().__init__(embedding_function, held.index, *args, **kwargs)
        held.label(self.index_to_docstore_id)
        self._held = held
        # LangChain compares with `score_threshold` by this, and not by the index's own metric.
        if self.index.metric_type == faiss.METRIC_INNER_PRODUCT:
            self.distance_strategy = DistanceStrategy.MAX_INNER_PRODUCT
        elif self.distance_strategy != DistanceStrategy.COSINE or is_centred(self._space()):
            self.distance_strategy = DistanceStrategy.EUCLIDEAN_DISTANCE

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
        if not LabelledIndex.is_plain(plain.index, space, scores):
            _check_documents(_documents(plain))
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
        names = [str(uuid.uuid4()) if n in (None, "") else n for n in ids or [""] * len(texts)]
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
        _check_documents(documents)
        with self.index.lock:
            vectors = self.index.space.check(vectors)
            self.delete(list(documents))
            docstore.add(documents)
            self._held.put(list(documents), vectors)

    def delete(self, ids: list[str] | None = None, **kwargs: Any) -> bool | None:
        """Delete these documents. Unknown ids are ignored."""
        if ids is None:
            raise InputError("give the ids of the documents to delete")
        with self.index.lock:
            if gone := self._held.remove(ids):
                self.docstore.delete(gone)
        return True

    def merge_from(self, target: langchain_faiss.FAISS) -> None:
        """Add the documents of a plain or upgraded store, which stays as it is."""
        names = target.index_to_docstore_id
        if shared := self._held.numbers.keys() & names.values():
            raise InputError(f"both stores hold the id {min(shared)!r}. Delete it from one")
        if names:
            vectors = target.index.reconstruct_batch(np.array(list(names)))
            self._put(_documents(target), vectors)

    def save_local(self, folder_path: str, index_name: str = "index") -> None:
        """Write NAME.upgraded and NAME.documents.json. LangChain's own two files are untouched."""
        self._held.save(_plain_path(folder_path, index_name), self._row)

    def _row(self, name: str) -> list[Any]:
        document: Any = self.docstore.search(name)
        return [name, document.page_content, document.metadata]

    @classmethod
    def load_local(
        cls,
        folder_path: str,
        embeddings: Embeddings,
        index_name: str = "index",
        *,
        allow_dangerous_deserialization: bool = False,
        io_flags: int = 0,
        check_source: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Open the upgrade of NAME.faiss. Until the first save, documents come from NAME.pkl.

        After a rollback it gives LangChain's own store. `check_source=False` gives the upgrade
        even then, or after a later save of the plain store.
        """

        def load_plain(file: Path, **options: Any) -> langchain_faiss.FAISS:
            options["allow_dangerous_deserialization"] = allow_dangerous_deserialization
            return langchain_faiss.FAISS.load_local(
                str(file.parent), embeddings, file.stem, **options
            )

        asked = _plain_path(folder_path, index_name)
        if check_source and is_not_upgraded_yet(asked):
            return load_plain(asked, io_flags=io_flags, **kwargs)
        live = live_after_rollback(asked, LANGCHAIN) if check_source else None
        if live and not documents_of(live):
            return load_plain(live, io_flags=io_flags, **kwargs)
        held, rows, path, source = LabelledIndex.load(asked, LANGCHAIN, check_source and not live)
        if rows is None:
            if not source.exists():
                raise InputError(f"{path} has no documents. After a refit, run meanbit cutover")
            old = load_plain(source, io_flags=faiss.IO_FLAG_MMAP_IFC)
            _check_documents(_documents(old))
            return cls(embeddings, held, old.docstore, old.index_to_docstore_id, **kwargs)
        documents = {
            n: Document(text, id=str(n), metadata=about) for n, text, about in rows.values()
        }
        names = {number: row[0] for number, row in rows.items()}
        store = cls(embeddings, held, InMemoryDocstore(documents), names, **kwargs)
        return store.to_plain() if live else store

    def to_plain(self) -> langchain_faiss.FAISS:
        """LangChain's own store, with these documents and their vectors in a flat index."""
        with self.index.lock:
            flat = faiss.IndexFlat(self.index.d, self.index.metric_type)
            flat.add(self._held.vectors())
            return langchain_faiss.FAISS(
                self.embedding_function,
                flat,
                InMemoryDocstore(_documents(self)),
                dict(enumerate(self.index_to_docstore_id.values())),
                self.override_relevance_score_fn,
                self._normalize_L2,
                self.distance_strategy,
            )

    def _space(self) -> object:
        return self.index.space

    def _unbounded_relevance(self) -> Callable[[float], float]:
        if self.index.metric_type == faiss.METRIC_L2:
            return super()._unbounded_relevance()
        scale = score_scale(self._space())
        return lambda score: score / scale


def _plain_path(folder: str, name: str) -> Path:
    return Path(folder).expanduser() / f"{name}.faiss"


def _documents(store: Any) -> dict[str, Document]:
    return {name: store.docstore.search(name) for name in store.index_to_docstore_id.values()}


def _check_documents(documents: dict[str, Document]) -> None:
    for name, document in documents.items():
        if type(document) is not Document:
            kind = type(document).__name__
            raise InputError(f"document {name!r} is a {kind}, and only a Document can be saved")
        check_metadata(name, document.metadata)
