from contextlib import closing
from functools import cache

import pytest
from qdrant_client import QdrantClient

import meanbit
from integration.qdrant.engines import REAL, SERVERS, Engine, server
from integration.qdrant.front import Front
from integration.qdrant.relay import Relay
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
served = _engine(SERVERS)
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


@pytest.fixture
def relay():
    with closing(Relay(server())) as started:
        yield started


@pytest.fixture
def relayed(relay, tmp_path):
    """An engine whose requests pass through `relay`."""
    with closing(Engine("rest", tmp_path, relay)) as opened:
        yield opened
