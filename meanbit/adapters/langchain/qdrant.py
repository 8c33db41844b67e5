"""LangChain's Qdrant store over a wrapped client."""

import re
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import langchain_qdrant
from langchain_core.documents import Document
from qdrant_client import models

from meanbit.adapters.frameworks.relevance import score_scale
from meanbit.adapters.langchain import _internals
from meanbit.adapters.langchain.relevance import BoundedRelevance
from meanbit.adapters.qdrant import wrap

_internals.check(langchain_qdrant.QdrantVectorStore)

ID_KEY = "document_id"

_POINT_NUMBER = re.compile(r"0|[1-9][0-9]{0,18}")


def point_id(document_id: Any) -> Any:
    """Qdrant takes only numbers and UUIDs. Any other id becomes a UUID derived from it."""
    if not isinstance(document_id, str):
        return document_id
    if _POINT_NUMBER.fullmatch(document_id):
        return int(document_id)
    try:
        uuid.UUID(document_id)
    except ValueError:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, document_id))
    return document_id


class QdrantVectorStore(BoundedRelevance, langchain_qdrant.QdrantVectorStore):
    """Takes LangChain's arguments, wraps the client, and accepts any text as a document's id.

    `point_metadata=False` leaves `_id` and `_collection_name` out of the metadata.
    """

    def __init__(self, client: Any, *args: Any, point_metadata: bool = True, **kwargs: Any) -> None:
        self._wrapped = wrap(client)
        self._point_metadata = point_metadata
        super().__init__(self._wrapped, *args, **kwargs)

    def _generate_batches(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        ids: Sequence[str | int | None] | None = None,
        batch_size: int = 64,
    ) -> Generator[tuple[list[str | int], list[models.PointStruct]], Any, None]:
        texts = list(texts)
        given = [str(uuid.uuid4()) if each is None else each for each in ids or [None] * len(texts)]
        for batch, points in super()._generate_batches(texts, metadatas, given, batch_size):
            for document_id, point in zip(batch, points, strict=True):
                point.id = point_id(document_id)
                if str(point.id) != str(document_id):
                    point.payload = {**(point.payload or {}), ID_KEY: document_id}
            yield batch, points

    def _document_from_point(  # type: ignore[override]
        self, scored_point: Any, collection_name: str, content_key: str, metadata_key: str
    ) -> Document:
        payload = scored_point.payload
        metadata = dict(payload.get(metadata_key) or {})
        if self._point_metadata:
            metadata |= {"_id": scored_point.id, "_collection_name": collection_name}
        # The application may use the same key for something else.
        stored = payload.get(ID_KEY)
        ours = isinstance(stored, str) and point_id(stored) == scored_point.id
        document_id = stored if ours else str(scored_point.id)
        return Document(payload.get(content_key, ""), id=document_id, metadata=metadata)

    def delete(self, ids: Any = None, **kwargs: Any) -> bool | None:
        """`ids` may also be a filter or selector, which LangChain passes on to the client."""
        listed = isinstance(ids, list | tuple | set)
        return super().delete(list(map(point_id, ids)) if listed else ids, **kwargs)

    def get_by_ids(self, ids: Sequence[str | int], /) -> list[Document]:
        return super().get_by_ids([point_id(each) for each in ids])

    def _space(self) -> object:
        return self._wrapped.setup(self.collection_name).space

    def _unbounded_relevance(self) -> Callable[[float], float]:
        usual = super()._unbounded_relevance()
        dense_euclid = self.distance == models.Distance.EUCLID and self.retrieval_mode == "dense"
        if dense_euclid or self.distance == models.Distance.COSINE:
            return usual
        # LangChain's own formula takes a dot product for a distance, and reverses the order.
        scale = score_scale(self._space())
        return lambda score: score / scale
