"""A wrapped collection answers as Chroma's own does."""

import asyncio
import copy
import itertools
import pickle

import chromadb
import numpy as np
import pytest
from chromadb.api import ClientAPI
from chromadb.api.async_client import AsyncClient
from chromadb.errors import InvalidArgumentError

import meanbit
from integration.chroma import support
from integration.chroma.support import Hashed, assert_exact, names
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.stored.settings import DISTANCES
from meanbit.adapters.registry import open_store
from meanbit.core.errors import InputError

GRAPH = {"hnsw": {"space": "cosine", "ef_search": 600}}


def fill(collection, rows):
    numbers = range(len(rows))
    collection.add(
        names(len(rows)),
        rows,
        [{"n": n, "half": n % 2, "tags": ["a", f"t{n % 7}"]} if n % 50 else None for n in numbers],
        [f"text {n} {'rare' if n % 200 == 1 else 'usual'}" for n in numbers],
        uris=[f"file:{n}" if n % 50 else None for n in numbers],
    )
    return collection


@pytest.fixture(params=["centred", "compact", "servable"])
def layout(request):
    return request.param


@pytest.fixture
def client(plain, layout):
    return wrap(plain, servable=layout == "servable")


@pytest.fixture
def docs(client, space, rows):
    return fill(client.create_collection("docs", configuration=GRAPH, space=space), rows)


either_place = pytest.mark.parametrize("layout", ["compact", "servable"])


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for column, values in theirs.items():
        assert type(ours[column]) is type(values), column
        if column in ("embeddings", "distances") and values is not None:
            assert np.shape(ours[column]) == np.shape(values)
            assert np.asarray(ours[column]).dtype == np.asarray(values).dtype
            np.testing.assert_allclose(ours[column], values, atol=1e-5)
        else:
            assert ours[column] == values, column


def test_every_include_gives_chromas_reply(plain, docs, space, rows, queries):
    native = fill(plain.create_collection("native", configuration=GRAPH), rows)
    columns = ["embeddings", "metadatas", "documents", "uris"]
    for size in range(5):
        for include in itertools.combinations(columns, size):
            for asked in ({"ids": ["50", "3", "nobody"]}, {"where": {"n": -1}}, {"limit": 2}):
                assert_same(*(c.get(include=list(include), **asked) for c in (docs, native)))
            for asked in ({"ids": ["50"]}, {"where": {"n": -1}}, {"ids": []}):
                ours, theirs = (
                    c.query(queries[:2], include=list(include), **asked) for c in (docs, native)
                )
                assert_same(ours, theirs)
    assert_same(docs.peek(3), native.peek(3))
    assert_same(docs.get(where={"half": 1}, offset=4, limit=3), native.get(None, {"half": 1}, 3, 4))
    if space.scores == "original":
        assert_same(docs.query(queries), native.query(queries))


def test_filters_give_the_true_top_k(docs, space, rows, queries):
    numbers = np.arange(len(rows))
    tagged = numbers % 50 > 0
    for asked, kept in [
        ({}, numbers >= 0),
        ({"where": {"half": 1}}, numbers % 2 == 1),
        ({"where": {"n": {"$in": [3, 4, 5]}}}, np.isin(numbers, [3, 4, 5])),
        ({"where": {"tags": {"$contains": "t3"}}}, (numbers % 7 == 3) & tagged),
        ({"where_document": {"$contains": "rare"}}, numbers % 200 == 1),
        ({"where_document": {"$not_contains": "rare"}}, numbers % 200 != 1),
        ({"ids": names(300)}, numbers < 300),
        ({"ids": names(4), "where": {"half": 1}}, (numbers < 4) & (numbers % 2 == 1)),
        ({"ids": names(9), "where": {"half": 1}}, (numbers < 9) & (numbers % 2 == 1)),
    ]:
        ids = [str(n) for n in numbers[kept]]
        assert_exact(docs.query(queries, **asked), space, queries, rows[kept], 10, ids)


def test_a_broad_filter_is_right_even_far_from_the_query(plain, spaces, cone):
    space, vectors, query = spaces["compact"], cone(2000, 32), cone(1, 32, seed=1)
    ranks = np.argsort(np.argsort(-space.score(query, vectors)[0]))
    docs = wrap(plain, servable=True).create_collection("docs", space=space)
    docs.add(names(2000), vectors, [{"odd": int(r % 2), "far": int(r > 900)} for r in ranks])
    open_store(plain).open("docs").tuning.set_candidates(30, 5)
    for key, kept in [("far", ranks > 900), ("odd", ranks % 2 == 1)]:
        ids = [str(row) for row in np.flatnonzero(kept)]
        reply = docs.query(query, n_results=5, where={key: 1})
        assert_exact(reply, space, query, vectors[kept], 5, ids)


def test_a_query_among_more_near_copies_than_candidates_looks_further(plain, cone):
    vectors = cone(1000, 32)
    space = meanbit.fit(vectors, scores="original", metric="euclid")
    near = vectors[0] + 0.002 * np.random.default_rng(0).standard_normal((93, 32), np.float32)
    vectors, queries = np.vstack([vectors, near[3:]]), near[:3]
    docs = wrap(plain, servable=True).create_collection("docs", space=space)
    docs.add(names(1090), vectors)
    open_store(plain).open("docs").tuning.set_candidates(30, 5)
    assert_exact(docs.query(queries, n_results=5), space, queries, vectors, 5)


@pytest.mark.parametrize("metric", ["dot", "euclid"])
@either_place
def test_rows_that_codes_cannot_place_are_found(plain, client, cone, metric):
    vectors, probes = cone(1500, 32), cone(8, 32, seed=1)
    space = meanbit.fit(vectors, scores="original", metric=metric)
    vectors[17] *= 1e4
    vectors[::30, 5] = probes[:3, 5] = 1000
    docs = client.create_collection("docs", space=space)
    docs.add(names(1500), vectors)
    docs.warm()
    vectors[[30, 31]] = vectors[[31, 30]]
    docs.upsert(["30", "31"], vectors[30:32])
    docs.add(["60"], probes[0])
    docs.delete(["0"])
    for first in (1, 100):
        ids = names(1500 - first, first)
        reply = docs.query(probes, ids=ids if first > 1 else None)
        wanted = support.exact(space, probes, vectors[first:], 10, ids)[1]
        np.testing.assert_allclose(reply["distances"], wanted, rtol=1e-5, atol=1e-5)
    assert not open_store(plain).open("docs").read(names(90), check=True).stale.any()


def test_one_coarse_column_does_not_hide_the_others(plain, cone):
    vectors = cone(3010, 32)
    vectors[:, 0] = np.random.default_rng(0).integers(0, 5, 3010) * 10
    space = meanbit.fit(vectors[10:], scores="original", metric="euclid")
    docs = wrap(plain).create_collection("docs", space=space)
    docs.add(names(3000), vectors[10:])
    assert_exact(docs.query(vectors[:10]), space, vectors[:10], vectors[10:], 10)


def test_writes_keep_chromas_meaning(docs, space, rows, queries):
    docs.query(queries)
    docs.add(["0", "new"], queries[:2])
    docs.update(["1", "nobody"], queries[2:4])
    docs.upsert(["2"], queries[4:5], [{"half": None, "fresh": True}])
    docs.update(["3"], metadatas=[{"n": None, "half": None, "tags": None}])
    assert docs.delete(where={"n": {"$gte": 590}}) == {"deleted": 10}
    now = np.vstack([rows[:1], queries[[2, 4]], rows[3:590], queries[1:2]])
    ids = [*names(590), "new"]
    reply = docs.get(include=["embeddings", "metadatas"])
    assert reply["ids"] == ids
    np.testing.assert_allclose(reply["embeddings"], now, atol=1e-6)
    assert reply["metadatas"][2] == {"n": 2, "tags": ["a", "t2"], "fresh": True}
    assert not reply["metadatas"][3]
    probes = np.vstack([queries, rows[590:]])
    assert_exact(docs.query(probes), space, probes, now, 10, ids)


@pytest.mark.parametrize("layout", ["centred", "compact"])
def test_text_goes_through_the_embedding_function(plain, layout):
    texts = [f"text {n}" for n in range(80)]
    vectors = np.array(Hashed()(texts), np.float32)
    space = meanbit.fit(vectors, scores="centred", codec={"compact": "allocated"}.get(layout))
    wrap(plain).create_collection("docs", embedding_function=Hashed(), space=space)
    docs = wrap(plain).get_collection("docs")
    docs.add(names(80), documents=texts)
    assert_exact(docs.query(query_texts=texts[:3]), space, vectors[:3], vectors, 10)
    docs.update(["5"], documents=["other"])
    assert docs.query(query_texts=["other"], n_results=1)["documents"] == [["other"]]


def test_a_data_loader_gets_the_uris(plain, docs, queries):
    loading = wrap(plain).get_collection("docs", data_loader=lambda uris: [u.upper() for u in uris])
    assert loading.get(["4"], include=["data"])["data"] == ["FILE:4"]
    assert loading.query(queries[0], ids=["4"], include=["data"])["data"] == [["FILE:4"]]


@pytest.mark.parametrize("method", ["add", "upsert", "update"])
def test_bad_input_is_refused_before_any_batch_is_written(docs, rows, method, monkeypatch):
    monkeypatch.setattr(docs._client.state.api, "read_limit", 2)
    write, ids = getattr(docs, method), ["1", "2", "x", "y", "z"]
    bad = rows[10:15].copy()
    bad[4, 3] = np.nan
    with pytest.raises(InputError, match="row 4 has NaN"):
        write(ids, bad)
    with pytest.raises(InputError, match="expected 32"):
        write(ids, rows[:5, :31])
    with pytest.raises(InputError, match="row 4 has the key '~mb0'"):
        write(ids, rows[:5], [None] * 4 + [{"~mb0": None}])
    assert docs.count() == len(rows)
    np.testing.assert_allclose(
        docs.get("1", include=["embeddings"])["embeddings"][0], rows[1], 0, 1e-6
    )


def test_a_batch_past_chromas_limit_is_split(plain, spaces, cone):
    count = plain.get_max_batch_size() + 10
    docs = wrap(plain).create_collection("docs", space=spaces["compact"])
    docs.add(names(count), cone(count, 32))
    assert docs.count() == count
    assert docs.delete(names(count - 1)) == {"deleted": count - 1}
    assert docs.get()["ids"] == [str(count - 1)]


def test_an_unwrapped_client_fails_loudly_even_when_empty(plain, client, space, rows):
    client.create_collection("docs", space=space)
    bare = plain.get_collection("docs")
    for call in (lambda: bare.add(["a"], rows[:1]), lambda: bare.query(rows[:1])):
        with pytest.raises(InvalidArgumentError, match="dimension"):
            call()
    assert bare.count() == 0


@pytest.mark.parametrize("codec", [None, "allocated"])
@pytest.mark.parametrize(
    "shape",
    [
        {"blocks": [meanbit.Block(8, centre=False, weight=0.5), meanbit.Block(24)]},
        {"projection": meanbit.Projection("pca", 16)},
        {"projection": meanbit.Projection("truncate", 29), "metric": "euclid"},
    ],
    ids=["blocks", "pca", "truncate"],
)
def test_blocks_and_projections_keep_the_originals(plain, rows, queries, codec, shape):
    space = meanbit.fit(rows, scores="centred", codec=codec, **shape)
    docs = wrap(plain).create_collection("docs", space=space)
    docs.add(names(90), rows[:90])
    assert_exact(docs.query(queries), space, queries, rows[:90], 10)
    np.testing.assert_array_equal(docs.get(include=["embeddings"])["embeddings"], rows[:90])
    with pytest.raises(InvalidArgumentError, match="dimension"):
        plain.get_collection("docs").query(queries)


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
def test_centred_vectors_of_any_length_come_back(plain, rows, queries, metric):
    space = meanbit.fit(rows, scores="centred", codec=None, metric=metric)
    scales = np.logspace(-14, 14, 29, dtype=np.float32)[:, None]
    docs = wrap(plain).create_collection("docs", space=space)
    docs.add(names(29), rows[:29] * scales)
    back = docs.get(include=["embeddings"])["embeddings"]
    np.testing.assert_allclose(back / scales, rows[:29], atol=2e-6)
    assert_exact(docs.query(queries), space, queries, rows[:29], 10)


def test_a_changed_stored_form_is_an_error_that_names_the_record(plain, docs, rows):
    bare = plain.get_collection("docs")
    ours = [key for key in bare.get("7")["metadatas"][0] if key.startswith("~mb")]
    width = bare.get_model().dimension
    bare.update(["7"], np.ones((1, width)), [dict.fromkeys(ours, "x") or None])
    with pytest.raises(meanbit.SpaceError, match="record '7'"):
        docs.get(include=["embeddings"])
    docs.upsert(["7"], rows[7])
    np.testing.assert_allclose(docs.get(include=["embeddings"])["embeddings"], rows, atol=1e-6)


def test_zero_vectors_get_chromas_distances(plain, rows, queries):
    vectors, probes = rows[:400].copy(), np.vstack([queries[:2], -queries[:1], np.zeros(32)])
    vectors[:300:2] = 0
    for metric, distance in DISTANCES.items():
        graph = {"hnsw": {"space": distance, "ef_search": 600}}
        native = plain.create_collection(f"{metric}-native", configuration=graph)
        native.add(names(6), vectors[:6])
        plans = [meanbit.fit(vectors, scores="original", metric=metric)]
        plans.append(meanbit.PendingSpace(32, scores="original", metric=metric))
        for number, plan in enumerate(plans):
            docs = wrap(plain).create_collection(f"{metric}-{number}", space=plan)
            docs.add(names(400), vectors)
            assert not docs.get(["0"], include=["embeddings"])["embeddings"].any()
            ours, theirs = (each.query(probes, ids=names(6)) for each in (docs, native))
            np.testing.assert_allclose(ours["distances"], theirs["distances"], 1e-5, 1e-5)
            wanted = support.exact(plans[0], probes, vectors, 10)[1]
            np.testing.assert_allclose(docs.query(probes)["distances"], wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("layout", ["centred", "compact"])
async def test_the_async_client_gives_the_same(connect, space, rows, queries):
    plain = connect()
    client = wrap(
        await chromadb.AsyncHttpClient(
            support.HOST,
            support.server_port(),
            settings=support.settings(),
            database=plain.database,
        )
    )
    docs = await client.get_or_create_collection("docs", configuration=GRAPH, space=space)
    assert docs.space == space
    await docs.warm()
    await asyncio.gather(*(docs.add(names(100, n), rows[n : n + 100]) for n in range(0, 600, 100)))
    for reply in await asyncio.gather(docs.query(queries), docs.query(queries)):
        assert_exact(reply, space, queries, rows, 10)
    assert isinstance(client, AsyncClient) and not isinstance(client, ClientAPI)
    for clone in (copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert await clone(client.plain).count_collections() == 2
        for handle in (clone(docs), await clone(client).get_collection("docs")):
            assert_exact(await handle.query(queries), space, queries, rows, 10)
    await docs.update(["0"], queries[:1])
    await docs.delete(["1"])
    await docs.modify(metadata={"a": 1})
    blocking = wrap(plain).get_collection("docs")
    assert_same(await docs.peek(), blocking.peek())
    assert_same(
        await wrap(await client.plain.get_collection("docs")).query(queries),
        blocking.query(queries),
    )
    assert [each.metadata for each in await client.list_collections()] == [{"a": 1}]
    await client.delete_collection("docs")
    assert await client.count_collections() == plain.count_collections() == 0
