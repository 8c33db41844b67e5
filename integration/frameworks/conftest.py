"""An embedding model with known vectors, and an empty upgraded collection on each backend."""

import os
import uuid
from contextlib import closing
from functools import cache

import chromadb
import faiss
import numpy as np
import pytest
from qdrant_client import models

import meanbit
from integration.qdrant.engines import DISTANCES, Engine
from meanbit.adapters import chroma, qdrant
from meanbit.adapters import faiss as upgraded_faiss

DIM = 24


@pytest.fixture(scope="session")
def corpus(cone):
    """corpus(length): text "n" has row n as its vector."""
    return cache(lambda length=1: cone(400, DIM) * np.float32(length))


@pytest.fixture(scope="session")
def fitted(corpus):
    @cache
    def fit(backend, scores, metric, length=1):
        usual = "rotated" if backend == "qdrant" else "allocated"
        codec = None if scores == "centred" else usual
        return meanbit.fit(corpus(length), scores=scores, metric=metric, codec=codec)

    return fit


@pytest.fixture(scope="session")
def chroma_client(tmp_path_factory):
    settings = chromadb.Settings(anonymized_telemetry=False)
    return chromadb.PersistentClient(str(tmp_path_factory.mktemp("chroma")), settings)


@pytest.fixture
def qdrant_engine(tmp_path):
    """Local mode, unless MEANBIT_QDRANT_ENGINE says "rest" or "grpc"."""
    with closing(Engine(os.environ.get("MEANBIT_QDRANT_ENGINE", "local"), tmp_path)) as engine:
        yield engine


@pytest.fixture
def empty(chroma_client, request):
    """empty(backend, space): a plain client or an upgraded index, and the collection's name."""

    def make(backend, space):
        name = f"docs-{uuid.uuid4().hex}"
        if backend == "faiss":
            kind = faiss.METRIC_L2 if space.metric == "euclid" else faiss.METRIC_INNER_PRODUCT
            return upgraded_faiss.wrap(faiss.IndexFlat(space.dim, kind), space), name
        if backend == "chroma":
            chroma.wrap(chroma_client).create_collection(name, space=space, embedding_function=None)
            return chroma_client, name
        engine = request.getfixturevalue("qdrant_engine")
        client, name = engine.client, engine.name()
        config = models.VectorParams(size=space.dim, distance=DISTANCES[space.metric])
        qdrant.wrap(client).create_collection(name, vectors_config=config, space=space)
        return client, name

    return make
