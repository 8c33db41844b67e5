"""LlamaIndex's Chroma store over a wrapped collection."""

from typing import Any

from llama_index.vector_stores import chroma

from meanbit.adapters.chroma import wrap
from meanbit.adapters.frameworks.relevance import snapped
from meanbit.adapters.llamaindex import _internals
from meanbit.adapters.llamaindex.queries import scale_for

_internals.check(chroma.ChromaVectorStore)


class _ScaledDistances:
    """A collection whose distances suit exp(-distance), which LlamaIndex applies in place."""

    def __init__(self, collection: Any) -> None:
        self.collection = collection

    def __getattr__(self, name: str) -> Any:
        # A copy asks for attributes before it has its collection.
        return getattr(vars(self).get("collection"), name)

    def query(self, query_embeddings: list[float], **options: Any) -> Any:
        reply = self.collection.query(query_embeddings=query_embeddings, **options)
        settings = self.collection.configuration
        kind = (settings.get("hnsw") or settings.get("spann") or {}).get("space", "l2")
        scale = 1.0 if kind == "cosine" else scale_for(self.collection.space, query_embeddings)

        def scaled(distance: float) -> float:
            # Under "ip", the distance is 1 less the dot product.
            distance = 1 - (1 - distance) / scale if kind == "ip" else distance / scale
            return min(max(1 - snapped(1 - distance), -700), 700)

        reply["distances"] = [list(map(scaled, row)) for row in reply["distances"]]
        return reply


class ChromaVectorStore(chroma.ChromaVectorStore):
    """Takes LlamaIndex's arguments, and wraps whichever collection they lead to."""

    _collection: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._collection = _ScaledDistances(wrap(self._collection))

    @property
    def client(self) -> Any:
        return self._collection.collection
