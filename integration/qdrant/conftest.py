import secrets
from contextlib import closing
from functools import cache

import pytest
from qdrant_client import QdrantClient

import meanbit
from integration.qdrant import servers
from integration.qdrant.engines import REAL, SERVERS, Engine, own_cluster, server
from integration.qdrant.front import Front
from integration.qdrant.relay import Relay
from integration.qdrant.samples import DIM
from meanbit.adapters.qdrant.stored import fence

_WITH_CONSENSUS = servers.SMALL | {"cluster.enabled": True}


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


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(fence, "QUIET_LEASE_SECONDS", 0.3)


def _fallbacks(caplog):
    return [each.message for each in caplog.get_records("call") if "its codes" in each.message]


@pytest.fixture
def falls_back(caplog):
    """For a test in which searches are meant to go without our vector."""
    yield
    assert _fallbacks(caplog)


@pytest.fixture(autouse=True)
def no_other_fallback(request, caplog):
    """A fallback gives the right hits, and so would hide a request that the server refuses."""
    yield
    # A node that is going down refuses searches of any form.
    if request.path.stem != "test_cluster" and "falls_back" not in request.fixturenames:
        assert not _fallbacks(caplog)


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


@pytest.fixture(scope="session")
def keyed_node():
    """A node that wants its key or a token, and has consensus, which shard keys need."""
    with own_cluster(1, key=secrets.token_hex(16), settings=_WITH_CONSENSUS) as cluster:
        yield cluster.nodes[0]


@pytest.fixture(params=SERVERS)
def keyed(request, keyed_node, tmp_path):
    with closing(Engine(request.param, tmp_path, keyed_node)) as opened:
        yield opened
