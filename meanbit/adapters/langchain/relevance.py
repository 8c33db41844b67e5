"""Relevance between 0 and 1, under thresholds that mean what they do on the plain store."""

from collections.abc import Callable
from typing import Any

from langchain_core.vectorstores import VectorStore

from meanbit.adapters.frameworks.relevance import bounded, is_centred


class BoundedRelevance(VectorStore):
    override_relevance_score_fn: Callable[[float], float] | None = None

    def _space(self) -> object:
        raise NotImplementedError

    def _unbounded_relevance(self) -> Callable[[float], float]:
        return super()._select_relevance_score_fn()

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        if self.override_relevance_score_fn:
            return self.override_relevance_score_fn
        relevance = self._unbounded_relevance()
        return lambda score: bounded(relevance(float(score)))

    def _bend_threshold(self, options: dict[str, Any]) -> dict[str, Any]:
        """Bent as the scores are, 0 keeps out what was negative, and 1 admits a duplicate."""
        least = options.get("score_threshold")
        if least is None or self.override_relevance_score_fn or least > 1:
            return options
        admits_all = least <= 0 and is_centred(self._space())
        return options if admits_all else {**options, "score_threshold": bounded(least)}

    def similarity_search_with_relevance_scores(self, query: str, k: int = 4, **kwargs: Any) -> Any:
        options = self._bend_threshold(kwargs)
        return super().similarity_search_with_relevance_scores(query, k, **options)

    async def asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> Any:
        options = self._bend_threshold(kwargs)
        return await super().asimilarity_search_with_relevance_scores(query, k, **options)
