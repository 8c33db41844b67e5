"""Points and comparisons that the Qdrant tests share."""

import numpy as np
import pytest
from qdrant_client import models

from integration.qdrant.engines import params
from meanbit.adapters.qdrant import wrap
from meanbit.adapters.qdrant.stored.record import fingerprint_in

DIM = 48


def points(vectors, first=0, name=None):
    return [
        models.PointStruct(
            id=row,
            vector=vector if name is None else {name: vector},
            payload={"group": row % 7, "half": row % 2, "row": row},
        )
        for row, vector in enumerate(np.asarray(vectors).tolist(), start=first)
    ]


def upgraded(engine, space, vectors=(), **options):
    """A wrapped client, and the name of a new collection of these vectors."""
    client, name = wrap(engine.client, **options), engine.name()
    client.create_collection(name, params(space.dim, space.metric), space=space)
    if len(vectors):
        client.upsert(name, points(vectors))
    return client, name


def aliased(engine, vectors, **settings):
    """The name of a new plain collection of these vectors, and an alias of it."""
    raw, source, alias = engine.client, engine.name(), engine.name()
    raw.create_collection(source, params(vectors.shape[1]), **settings)
    raw.upload_points(source, points(vectors), batch_size=20 if settings else 500, wait=True)
    made = models.CreateAlias(collection_name=source, alias_name=alias)
    raw.update_collection_aliases([models.CreateAliasOperation(create_alias=made)])
    return source, alias


def our_names(client, name):
    vectors = client.get_collection(name).config.params.vectors
    return [each for each in vectors if fingerprint_in(each)] if isinstance(vectors, dict) else []


def assert_same(found, expected, tolerance=1e-4):
    """The same scores in order, and the same hits except where scores tie."""
    assert expected, "the comparison is empty"
    scores = [hit.score for hit in expected]
    assert [hit.score for hit in found] == pytest.approx(scores, abs=tolerance, rel=tolerance)
    known = {hit.id: hit for hit in expected}
    for hit in found:
        twin = known.get(hit.id)
        assert hit.score == pytest.approx(
            (twin or expected[-1]).score, abs=tolerance, rel=tolerance
        )
        assert twin is None or hit.payload == twin.payload


def assert_exact(hits, space, query, vectors, k=10, tolerance=1e-3):
    """For a collection whose ids are the rows of `vectors`."""
    scores = space.score(query, vectors)[0]
    scores = np.sqrt(np.abs(scores)) if space.metric == "euclid" else scores
    best = np.sort(scores)[:k] if space.metric == "euclid" else -np.sort(-scores)[:k]
    close = {"atol": tolerance, "rtol": tolerance}
    np.testing.assert_allclose([hit.score for hit in hits], best, **close)
    np.testing.assert_allclose(scores[[hit.id for hit in hits]], best, **close)
