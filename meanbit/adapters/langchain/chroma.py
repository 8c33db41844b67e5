"""LangChain's Chroma store over a wrapped client."""

import math
from collections.abc import Callable
from typing import Any

import langchain_chroma

from meanbit.adapters.chroma import wrap
from meanbit.core.relevance import bounded, score_scale


class Chroma(langchain_chroma.Chroma):
    """Takes LangChain's arguments, and wraps whichever client they lead to."""

    # LangChain opens the collection in the same call that builds the client.
    @property
    def _client(self) -> Any:
        return self._wrapped_client

    @_client.setter
    def _client(self, client: Any) -> None:
        self._wrapped_client = wrap(client)

    def reset_collection(self) -> None:
        """Empty the collection, and keep its Space."""
        collection: Any = self._chroma_collection
        if collection is None or collection.is_plain:
            super().reset_collection()
            return
        while ids := collection.get(limit=self._client.get_max_batch_size(), include=[])["ids"]:
            collection.delete(ids=ids)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        usual = super()._select_relevance_score_fn()
        if self.override_relevance_score_fn:
            return usual
        collection: Any = self._collection
        scale = score_scale(collection.space)
        if usual is self._euclidean_relevance_score_fn:
            return lambda squared: bounded(1 - squared / scale / math.sqrt(2))
        return lambda distance: bounded((1 - distance) / scale)
