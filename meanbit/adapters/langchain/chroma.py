"""LangChain's Chroma store over a wrapped client."""

from collections.abc import Callable
from typing import Any

import langchain_chroma

from meanbit.adapters.chroma import wrap
from meanbit.adapters.frameworks.relevance import score_scale
from meanbit.adapters.langchain import _internals
from meanbit.adapters.langchain.relevance import BoundedRelevance

_internals.check(langchain_chroma.Chroma)


class Chroma(BoundedRelevance, langchain_chroma.Chroma):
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

    def _space(self) -> object:
        collection: Any = self._collection
        return collection.space

    def _unbounded_relevance(self) -> Callable[[float], float]:
        usual = super()._unbounded_relevance()
        if usual is self._euclidean_relevance_score_fn:
            return usual
        scale = score_scale(self._space())
        return lambda distance: (1 - distance) / scale
