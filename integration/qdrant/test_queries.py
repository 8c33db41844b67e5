"""Every kind of query, on an upgraded collection and on a plain one that must reply the same.

For centred scores the plain collection holds vectors that were centred beforehand.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from qdrant_client import models as m

from integration.qdrant.engines import REAL, Engine, equals, params
from integration.qdrant.samples import DIM, assert_same
from meanbit import InputError
from meanbit.adapters.qdrant import wrap

ROWS, STRAYS = 150, 25
SPARSE = m.SparseVector(indices=[1, 2, 3], values=[1.0, 0.5, 0.25])


def pair(positive, negative):
    return m.ContextPair(positive=positive, negative=negative)


def recommend(positive, negative=None, strategy=None):
    given = m.RecommendInput(positive=positive, negative=negative, strategy=strategy)
    return m.RecommendQuery(recommend=given)


def feedback(target, examples):
    items = [m.FeedbackItem(example=each, score=1 - row / 4) for row, each in enumerate(examples)]
    strategy = m.NaiveFeedbackStrategy(naive={"a": 0.7, "b": 1.0, "c": 0.3})
    given = m.RelevanceFeedbackInput(target=target, feedback=items, strategy=strategy)
    return m.RelevanceFeedbackQuery(relevance_feedback=given)


def dense(query, **more):
    return m.Prefetch(query=query, using="text", **more)


def fused(kind, q):
    sparse = m.Prefetch(query=SPARSE, using="words", limit=15)
    return {
        "query": m.FusionQuery(fusion=kind),
        "prefetch": [dense(q[0], limit=15), sparse],
        "using": None,
    }


QUERIES = {
    "list": lambda q: {"query": q[0]},
    "array": lambda q: {"query": np.array(q[0])},
    "nearest": lambda q: {"query": m.NearestQuery(nearest=q[0]), "limit": 40},
    "offset": lambda q: {"query": q[0], "limit": 5, "offset": 30},
    "filter": lambda q: {"query": q[0], "query_filter": equals("group", 3)},
    "id": lambda q: {"query": 3},
    "id of a stray": lambda q: {"query": ROWS - 1, "query_filter": equals("half", 1)},
    "exact": lambda q: {"query": q[0], "search_params": m.SearchParams(exact=True)},
    "mmr": lambda q: {
        "query": m.NearestQuery(nearest=q[0], mmr=m.Mmr(diversity=0.0, candidates_limit=30))
    },
    "diverse mmr": lambda q: {
        "query": m.NearestQuery(nearest=q[0], mmr=m.Mmr(diversity=0.6, candidates_limit=12)),
        "limit": 4,
    },
    "average": lambda q: {"query": recommend([1, q[0]], [2])},
    "best score": lambda q: {"query": recommend([1, q[0]], [q[1]], "best_score")},
    "sum of scores": lambda q: {"query": recommend([1, q[0]], [2], "sum_scores")},
    "discover": lambda q: {
        "query": m.DiscoverQuery(discover={"target": q[0], "context": [pair(1, q[1])]})
    },
    "context": lambda q: {"query": m.ContextQuery(context=[pair(q[0], 2)]), "limit": ROWS},
    "feedback": lambda q: {"query": feedback(q[0], [1, q[1], 2])},
    "rrf": lambda q: fused("rrf", q),
    "dbsf": lambda q: fused("dbsf", q),
    "rescoring of sparse": lambda q: {
        "query": q[0],
        "prefetch": m.Prefetch(query=SPARSE, using="words", limit=40),
    },
    "nested": lambda q: {
        "query": q[2],
        "prefetch": dense(
            q[1], limit=20, prefetch=[dense(q[0], limit=50, filter=equals("half", 0))]
        ),
    },
    "id in a prefetch": lambda q: {"query": q[0], "prefetch": dense(5, limit=20)},
    "formula": lambda q: {
        "query": m.FormulaQuery(
            formula=m.SumExpression(sum=["$score", m.MultExpression(mult=["half", 0.1])])
        ),
        "prefetch": dense(q[0], limit=30),
        "using": None,
    },
    "other vector": lambda q: {"query": [1.0, 0.5, 0.0], "using": "image"},
    "multi-vector": lambda q: {"query": [[1.0, 0.5], [0.0, 1.0]], "using": "tokens"},
    "sparse": lambda q: {"query": SPARSE, "using": "words"},
}
READ_CENTRED_DISTANCES = ("dbsf", "formula")
# With centred scores these work on cosines, whatever the collection's metric.
ON_COSINES = (
    "average",
    "best score",
    "sum of scores",
    "discover",
    "context",
    "feedback",
    "diverse mmr",
)


def full_points(vectors):
    random = np.random.default_rng(0)
    return [
        m.PointStruct(
            id=row,
            vector={
                "text": vector,
                "image": random.normal(size=3).tolist(),
                "tokens": random.normal(size=(2, 2)).tolist(),
                "words": m.SparseVector(indices=[row % 3, 3], values=random.random(2).tolist()),
            },
            payload={"group": row % 7, "half": row % 2},
        )
        for row, vector in enumerate(vectors.tolist())
    ]


def config(metric):
    tokens = params(2, "dot", multivector_config=m.MultiVectorConfig(comparator="max_sim"))
    return {
        "vectors_config": {"text": params(DIM, metric), "image": params(3), "tokens": tokens},
        "sparse_vectors_config": {"words": m.SparseVectorParams()},
    }


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((kind, scores, metric), id=f"{kind}-{scores}-{metric}")
        for kind in ["local", *REAL]
        for scores in ("original", "centred")
        for metric in (("cosine",) if kind == "local" else ("cosine", "dot", "euclid"))
    ],
)
def both(request, tmp_path_factory, fit, cone):
    kind, scores, metric = request.param
    engine = Engine(kind, tmp_path_factory.mktemp("queries"))
    space, client = fit(scores, metric), wrap(engine.client)
    vectors = cone(ROWS, DIM, 1) * np.linspace(0.9, 1.1, ROWS, dtype=np.float32)[:, None]
    queries = cone(3, DIM, 2)
    ours, plain = engine.name("ours"), engine.name("plain")
    client.create_collection(ours, **config(metric), space=space, vector="text")
    client.upsert(ours, full_points(vectors))
    if kind != "local":
        engine.optimise(ours)
    centred = scores == "centred"
    engine.client.create_collection(
        plain, **config("cosine" if centred and metric == "dot" else metric)
    )
    engine.client.upsert(plain, full_points(space.prepare(vectors) if centred else vectors))
    cosines = engine.name("cosines")
    if centred and metric == "euclid":
        engine.client.create_collection(cosines, **config("cosine"))
        engine.client.upsert(cosines, full_points(space.prepare(vectors)))
    yield SimpleNamespace(
        cosines=cosines,
        client=client,
        engine=engine,
        ours=ours,
        plain=plain,
        vectors=vectors,
        strays=full_points(vectors)[-STRAYS:],
        queries=queries.tolist(),
        plain_queries=(space.prepare_queries(queries) if centred else queries).tolist(),
        centred_euclid=centred and metric == "euclid",
        centred=centred,
        metric=metric,
        tolerance=1e-3 if centred else 1e-5,
    )
    engine.close()


@pytest.fixture(params=["all encoded", "with strays"])
def either(request, both):
    writer = both.client if request.param == "all encoded" else both.engine.client
    writer.upsert(both.ours, both.strays)
    return both


def ask(both, method, make, twin=None):
    found = getattr(both.client, method)(both.ours, **{"using": "text", **make(both.queries)})
    plain = getattr(both.engine.client, method)
    return found, plain(twin or both.plain, **{"using": "text", **make(both.plain_queries)})


@pytest.mark.parametrize("kind", QUERIES)
def test_a_query_gives_the_plain_collections_reply(either, kind):
    if either.centred_euclid and kind in READ_CENTRED_DISTANCES:
        with pytest.raises(InputError, match="Use RRF"):
            ask(either, "query_points", QUERIES[kind])
        return
    twin = either.cosines if either.centred_euclid and kind in ON_COSINES else None
    found, expected = ask(either, "query_points", QUERIES[kind], twin)
    if twin and kind in ("average", "diverse mmr"):
        for hit in expected.points:
            hit.score = (2 - 2 * hit.score) ** 0.5
    assert_same(found.points, expected.points, either.tolerance)


def test_a_threshold_keeps_its_meaning(either):
    _, everything = ask(either, "query_points", lambda q: {"query": q[0], "limit": 20})
    cut = (everything.points[6].score + everything.points[7].score) / 2
    found, expected = ask(either, "query_points", lambda q: {"query": q[0], "score_threshold": cut})
    assert len(found.points) == 7
    assert_same(found.points, expected.points, either.tolerance)


def test_groups(either):
    request = {"group_by": "group", "limit": 4, "group_size": 3}
    found, expected = ask(either, "query_points_groups", lambda q: {"query": q[0], **request})
    assert [group.id for group in found.groups] == [group.id for group in expected.groups]
    for group, twin in zip(found.groups, expected.groups, strict=True):
        assert_same(group.hits, twin.hits, either.tolerance)


def test_a_batch_is_rewritten_and_the_callers_requests_are_not(either):
    def requests(q):
        return [
            m.QueryRequest(query=q[0], using="text", limit=4, with_payload=True),
            m.QueryRequest(query=7, using="text", filter=equals("half", 0), offset=2),
            m.QueryRequest(query=SPARSE, using="words", prefetch=dense(q[1], limit=30)),
        ]

    given = requests(either.queries)
    found = either.client.query_batch_points(either.ours, given)
    expected = either.engine.client.query_batch_points(either.plain, requests(either.plain_queries))
    for reply, twin in zip(found, expected, strict=True):
        assert_same(reply.points, twin.points, either.tolerance)
    assert given == requests(either.queries)


def test_lookup_from_another_collection_uses_its_original_vector(both, fit):
    other = both.engine.name()
    space = fit("centred", both.metric, seed=5)
    both.client.create_collection(other, params(DIM, both.metric), space=space)
    both.client.upsert(other, [m.PointStruct(id=900, vector=both.vectors[4].tolist())])
    place = m.LookupLocation(collection=other, vector="")
    found = both.client.query_points(both.ours, 900, using="text", lookup_from=place).points
    expected = both.engine.client.query_points(both.plain, 4, using="text", limit=9).points
    assert found[0].id == 4 or both.metric == "dot"
    assert_same([hit for hit in found if hit.id != 4][:9], expected, both.tolerance)


def test_an_unknown_id_is_the_engines_own_error(both):
    with pytest.raises(Exception, match="12345") as raised:
        both.client.query_points(both.ours, recommend([1, 12345]), using="text")
    assert not isinstance(raised.value, InputError)


def test_replies_show_the_users_vectors_and_never_ours(both):
    client, name, shown = both.client, both.ours, {"text", "image", "tokens", "words"}
    asked = {"query": both.queries[0], "using": "text", "with_vectors": True}
    request = m.QueryRequest(query=both.queries[0], using="text", with_vector=True)
    replies = [
        client.query_points(name, **asked).points,
        client.query_points_groups(name, "group", **asked).groups[0].hits,
        client.query_batch_points(name, [request])[0].points,
        client.retrieve(name, [1, 2], with_vectors=True),
        client.scroll(name, with_vectors=True)[0],
    ]
    for point in (point for reply in replies for point in reply):
        assert point.vector.keys() == shown
        original = both.vectors[point.id]
        original = original / np.linalg.norm(original) if both.metric == "cosine" else original
        np.testing.assert_allclose(point.vector["text"], original, atol=1e-6)
    assert client.retrieve(name, [1], with_vectors=["image"])[0].vector.keys() == {"image"}
    assert client.get_collection(name).config.params.vectors.keys() == shown - {"words"}
