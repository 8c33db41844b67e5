"""LlamaIndex's Qdrant store over wrapped clients."""

from typing import Any

from llama_index.core.vector_stores.types import (
    VectorStoreQuery,
    VectorStoreQueryMode,
    VectorStoreQueryResult,
)
from llama_index.vector_stores import qdrant
from pydantic import PrivateAttr
from qdrant_client import models

from meanbit.adapters.llamaindex import _internals
from meanbit.adapters.llamaindex.queries import mmr_settings, similarities
from meanbit.adapters.qdrant import wrap

_internals.check(qdrant.QdrantVectorStore)

_NOT_DENSE = (VectorStoreQueryMode.HYBRID, VectorStoreQueryMode.SPARSE)
_METRICS: dict[Any, str] = {models.Distance.COSINE: "cosine", models.Distance.DOT: "dot"}


class QdrantVectorStore(qdrant.QdrantVectorStore):
    """Takes LlamaIndex's arguments, and wraps both clients. It adds the mode "mmr"."""

    _distance: models.Distance | None = PrivateAttr(None)

    def __init__(
        self, collection_name: str, client: Any = None, aclient: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(
            collection_name, client and wrap(client), aclient and wrap(aclient), **kwargs
        )
        # Given only a URL, LlamaIndex has made plain clients.
        self._client: Any = self._client and wrap(self._client)
        self._aclient: Any = self._aclient and wrap(self._aclient)

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        if query.mode == VectorStoreQueryMode.MMR:
            points = self._client.query_points(**self._mmr_request(query, kwargs)).points
            result = self.parse_to_query_result(points)
        else:
            result = super().query(query, **kwargs)
        if query.mode in _NOT_DENSE:
            return result
        if self._distance is None:
            self._learn_distance(self._client.get_collection(self.collection_name))
        return self._rescaled(result, query, self._client.setup(self.collection_name).space)

    async def aquery(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        self._ensure_async_client()
        if query.mode == VectorStoreQueryMode.MMR:
            if self._legacy_vector_format is None:
                await self._adetect_vector_format(self.collection_name)
            reply = await self._aclient.query_points(**self._mmr_request(query, kwargs))
            result = self.parse_to_query_result(reply.points)
        else:
            result = await super().aquery(query, **kwargs)
        if query.mode in _NOT_DENSE:
            return result
        if self._distance is None:
            self._learn_distance(await self._aclient.get_collection(self.collection_name))
        setup = await self._aclient.setup(self.collection_name)
        return self._rescaled(result, query, setup.space)

    def _mmr_request(self, query: VectorStoreQuery, options: dict[str, Any]) -> dict[str, Any]:
        weight, fetched = mmr_settings(query, options)
        mmr = models.Mmr(diversity=1 - weight, candidates_limit=fetched)
        shard = options.get("shard_identifier")
        return {
            "collection_name": self.collection_name,
            "query": models.NearestQuery(nearest=query.query_embedding or [], mmr=mmr),
            "using": self.dense_vector_name,
            "limit": query.similarity_top_k,
            "query_filter": options.get("qdrant_filters") or self._build_query_filter(query),
            "shard_key_selector": None
            if shard is None
            else self._generate_shard_key_selector(shard),
        }

    def _learn_distance(self, info: models.CollectionInfo) -> None:
        vectors: Any = info.config.params.vectors
        vector = vectors[self.dense_vector_name] if isinstance(vectors, dict) else vectors
        self._distance = vector.distance

    def _rescaled(
        self, result: VectorStoreQueryResult, query: VectorStoreQuery, space: object
    ) -> VectorStoreQueryResult:
        metric, scores = _METRICS.get(self._distance, "euclid"), result.similarities or []
        if metric == "euclid":
            scores = [distance**2 for distance in scores]
        result.similarities = similarities(scores, metric, space, query.query_embedding)
        return result

    def clear(self) -> None:
        """Remove every node. An upgraded collection keeps its Space."""
        name = self.collection_name
        if self._collection_exists(name) and self._client.setup(name, fresh=True).record:
            self._client.delete(name, models.Filter())
        else:
            super().clear()

    async def aclear(self) -> None:
        self._ensure_async_client()
        name = self.collection_name
        exists = await self._acollection_exists(name)
        if exists and (await self._aclient.setup(name, fresh=True)).record:
            await self._aclient.delete(name, models.Filter())
        else:
            await super().aclear()
