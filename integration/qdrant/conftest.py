from contextlib import closing
from functools import cache

import pytest
from qdrant_client import QdrantClient

import meanbit
from integration.qdrant.engines import REAL, Engine
from integration.qdrant.front import Front
from integration.qdrant.samples import DIM


def _engine(kinds):
    @pytest.fixture(params=kinds)
    def engine(request, tmp_path):
        opened = Engine(request.param, tmp_path)
        yield opened
        opened.close()

    return engine


engine = _engine(["local", *REAL])
real_engine = _engine(REAL)
bridge = _engine(["bridge"])


@pytest.fixture(scope="session")
def fit(cone):
    @cache
    def fitted(scores="original", metric="cosine", codec="rotated", seed=0, **more):
        queries = cone(100, DIM, 50) + cone(1, DIM, 51) / 5
        sample = cone(600, DIM, seed)
        return meanbit.fit(
            sample, scores=scores, metric=metric, codec=codec, queries=queries, **more
        )

    return fitted


@pytest.fixture
def front(tmp_path, monkeypatch):
    monkeypatch.delenv("QDRANT_API_KEY", raising=False)
    with closing(Front(tmp_path / "front")) as started:
        yield started


@pytest.fixture
def remote(front):
    with closing(QdrantClient(url=front.url, check_compatibility=False)) as client:
        yield client
