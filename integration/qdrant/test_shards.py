"""Edge shards: the wrapper, `edge:` addresses, and all that a copy must carry."""

import uuid
from contextlib import closing

import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import QdrantClient
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, assert_exact, assert_same, points
from meanbit import InputError
from meanbit.adapters.qdrant import UpdateOperation, create_shard, repair, wrap
from meanbit.adapters.qdrant.edge import shard
from meanbit.adapters.qdrant.edge.as_edge import from_edge
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.migrate import cutover, migrate, plan, rollback, verify

NAME = "text é \u200b, using='x'"
INDEXES = {
    "tag": qe.PayloadSchemaType.Keyword,
    "tenant": qe.KeywordIndexParams(is_tenant=True, on_disk=True),
    "title": qe.TextIndexParams(
        tokenizer=qe.TokenizerType.Prefix,
        min_token_len=2,
        phrase_matching=True,
        stopwords=qe.StopwordsSet({qe.Language.English}, {"etc"}),
        stemmer=qe.SnowballParams(qe.SnowballLanguage.English),
    ),
    "when": qe.DatetimeIndexParams(is_principal=True),
    "row": qe.IntegerIndexParams(lookup=False, range=True),
}


def config(name=NAME):
    multi = qe.MultiVectorConfig(qe.MultiVectorComparator.MaxSim)
    return qe.EdgeConfig(
        {
            name: qe.EdgeVectorParams(DIM, qe.Distance.Cosine),
            "tokens": qe.EdgeVectorParams(2, qe.Distance.Dot, multivector_config=multi),
        },
        {"words": qe.EdgeSparseVectorParams(modifier=qe.Modifier.Idf, full_scan_threshold=99)},
        on_disk_payload=False,
        hnsw_config=qe.HnswIndexConfig(m=8, ef_construct=50, full_scan_threshold=500),
        optimizers=qe.EdgeOptimizersConfig(indexing_threshold=1),
    )


def shard_points(vectors, name=NAME):
    def point(row, vector):
        named = {"tokens": [[1.0, row]], "words": qe.SparseVector([row % 5], [row + 0.1])}
        payload = {
            "row": row,
            "when": f"2020-01-{1 + row % 28:02}T00:00:00Z",
            "nested": [{"é": None}],
        }
        kept = {} if row == 5 else {name: vector} if row == 6 else {**named, name: vector}
        return qe.Point(uuid.UUID(int=row) if row == 9 else row, kept, payload)

    return [point(*each) for each in enumerate(vectors.tolist())]


def requests(q):
    nearest = qe.Query.Nearest(q[0], NAME)
    pairs, sides = [qe.ContextPair(q[1], q[2])], qe.RecommendQuery([q[0], q[1]], [q[2]])
    items = [qe.FeedbackItem(q[1], 0.9), qe.FeedbackItem(q[2], 0.1)]
    feedback = qe.FeedbackNaiveQuery(q[0], items, qe.NaiveFeedbackStrategy(1, 2, 0.5))
    sparse = qe.Query.Nearest(qe.SparseVector([1], [2.0]), "words")
    stages = [qe.Prefetch(12, nearest), qe.Prefetch(12, sparse)]
    low_rows = qe.Filter([qe.FieldCondition("row", range=qe.RangeFloat(lt=30))])
    exact = qe.SearchParams(exact=True, acorn=qe.AcornSearchParams(True))
    queries = [
        qe.Mmr(q[0], 0.5, 12, NAME),
        qe.Query.RecommendBestScore(sides, NAME),
        qe.Query.RecommendSumScores(sides, NAME),
        qe.Query.Discover(qe.DiscoverQuery(q[0], pairs), NAME),
        qe.Query.Context(qe.ContextQuery(pairs), NAME),
        qe.Query.FeedbackNaive(feedback, NAME),
        qe.Query.Nearest([[1.0, 2.0]], "tokens"),
        sparse,
    ]
    return [
        *(qe.QueryRequest(5, query=each) for each in queries),
        qe.QueryRequest(5, offset=3, query=nearest, filter=low_rows, with_payload=True),
        qe.QueryRequest(5, query=nearest, params=exact),
        qe.QueryRequest(5, query=qe.Fusion.Rrf(4), prefetches=stages),
        qe.QueryRequest(5, query=qe.Fusion.Dbsf(), prefetches=stages),
        qe.QueryRequest(
            5, query=qe.Formula(qe.Expression.Variable("$score[0]")), prefetches=stages[:1]
        ),
    ]


def plain_shard(folder, vectors, name=NAME):
    folder.mkdir()
    made = qe.EdgeShard.create(str(folder), config(name))
    made.update(qe.UpdateOperation.upsert_points(shard_points(vectors, name)))
    for field, schema in INDEXES.items():
        made.update(qe.UpdateOperation.create_field_index(field, schema))
    return made


def indexes_of(opened):
    schema = opened.info().payload_schema
    return {field: (each.data_type, from_edge(each.params)) for field, each in schema.items()}


def everything(opened):
    records, _ = opened.scroll(qe.ScrollRequest(limit=1000, with_payload=True, with_vector=True))
    return {
        each.id: (
            each.payload,
            {
                n: repr(v) if n == "words" else np.round(v, 4).tolist()
                for n, v in each.vector.items()
            },
        )
        for each in records
    }


def test_every_method_of_a_shard_is_classified():
    own = {name for name in vars(shard.WrappedShard) if not name.startswith("_")}
    constructors = {"create", "load", "unpack_snapshot"}
    members = {name for name in dir(qe.EdgeShard) if not name.startswith("_")}
    assert members - own - constructors == shard.PASSED
    vector_operations = {n for n in dir(qe.UpdateOperation) if "vector" in n or "upsert" in n}
    assert vector_operations == {
        *("upsert_points", "update_vectors", "delete_vectors", "delete_vectors_by_filter"),
        *("create_dense_vector", "create_sparse_vector", "delete_vector_name"),
    }


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_a_wrapped_shard_replies_as_a_plain_one(tmp_path, fit, cone, scores):
    space, vectors, queries = fit(scores), cone(80, DIM), cone(3, DIM, 1)
    with (
        closing(plain_shard(tmp_path / "plain", space.prepare(vectors))) as plain,
        closing(create_shard(tmp_path / "ours", config(), space=space)) as ours,
    ):
        ours.update(UpdateOperation.upsert_points(shard_points(vectors)))
        prepared = space.prepare_queries(queries).tolist()
        for request, twin in zip(requests(queries.tolist()), requests(prepared), strict=True):
            assert_same(ours.query(request), plain.query(twin), 1e-3)
        search = qe.SearchRequest(qe.Query.Nearest(queries[0].tolist(), NAME), 3, with_vector=True)
        assert [hit.vector.keys() - {"tokens", "words"} for hit in ours.search(search)] == [
            {NAME}
        ] * 3
        with pytest.raises(InputError, match="infinity"):
            ours.query(qe.QueryRequest(3, query=qe.Query.Nearest([np.inf] * DIM, NAME)))


def test_updates_of_a_wrapped_shard(tmp_path, fit, cone):
    space, vectors = fit("centred"), cone(5, DIM)
    with closing(create_shard(tmp_path, config(), space=space)) as ours:
        ours.update(UpdateOperation.upsert_points(points=shard_points(cone(5, DIM, 1))))
        changed = [qe.PointVectors(row, {NAME: each}) for row, each in enumerate(vectors.tolist())]
        ours.update(UpdateOperation.update_vectors(changed))
        ours.update(UpdateOperation.delete_vectors([4], [NAME]))
        ours.update(
            UpdateOperation.delete_vectors_by_filter(qe.Filter([qe.HasIdCondition({3})]), [NAME])
        )
        ours.update(UpdateOperation.set_payload([0], {"seen": True}))
        assert (
            repair(ours, everything=True) == 0
            and ours.retrieve([0], True, False)[0].payload["seen"]
        )
        hits = ours.query(qe.QueryRequest(10, query=qe.Query.Nearest(vectors[0].tolist(), NAME)))
        assert_exact(hits, space, vectors[0], vectors[:3])
        with pytest.raises(InputError, match=r"meanbit\.adapters\.qdrant\.UpdateOperation"):
            ours.update(qe.UpdateOperation.update_vectors(changed))
        with pytest.raises(InputError, match=r"wrap\(shard, path\)"):
            wrap(ours.unwrapped)
        with pytest.raises(InputError, match="open elsewhere"):
            plan(f"edge:{tmp_path}")


def test_a_stream_into_a_shard(tmp_path, cone):
    pending = meanbit.PendingSpace(
        DIM, scores="original", codec="rotated", min_rows=50, max_rows=50
    )
    with closing(create_shard(tmp_path, config(), space=pending)) as ours:
        ours.update(UpdateOperation.upsert_points(shard_points(cone(80, DIM))))
        assert ours.space is not None and repair(ours, everything=True) == 0


@pytest.mark.parametrize("to", ["beside", "elsewhere/deeper", None])
def test_a_migration_carries_everything(tmp_path, cone, to):
    source, vectors = tmp_path / "docs", cone(120, DIM)
    with closing(plain_shard(source, vectors)) as plain:
        before, indexes = everything(plain), indexes_of(plain)
    target = tmp_path / to if to else source
    where = {"to": to if to == "beside" else f"edge:{target}"} if to else {}
    address = f"edge:{source}"
    migrate(address, scores="original", in_place=not to, **where)
    assert verify(address, **where).ok and cutover(address, **where).ok

    with closing(wrap(qe.EdgeShard.load(str(target)), target)) as moved:
        assert moved.space is not None and everything(moved) == before
        assert indexes_of(moved) == indexes
        latest = qe.OrderBy("when", qe.Direction.Desc)
        (hit,) = moved.query(qe.QueryRequest(1, query=latest, with_payload=True))
        assert hit.payload["when"].startswith("2020-01-28")
        kept = moved._engine.get_collection(target.name).config
        assert kept.params.vectors[NAME].on_disk and kept.hnsw_config.m == 8
        assert not kept.params.on_disk_payload and kept.optimizer_config.indexing_threshold == 1
        moved.update(UpdateOperation.delete_points([0]))
        moved.update(UpdateOperation.delete_field_index("tenant"))
    if not to:
        assert rollback(address).ok
        with closing(qe.EdgeShard.load(str(source))) as plain:
            assert everything(plain) == {key: each for key, each in before.items() if key != 0}


@pytest.mark.parametrize("field", INDEXES)
def test_verify_names_a_dropped_index(tmp_path, cone, field):
    plain_shard(tmp_path / "docs", cone(40, DIM)).close()
    migrate(f"edge:{tmp_path}", scores="centred", to="new")
    with closing(qe.EdgeShard.load(str(tmp_path / "new"))) as copy:
        copy.update(qe.UpdateOperation.delete_field_index(field))
    (difference,) = verify(f"edge:{tmp_path}", "docs", to="new").differences
    assert f"payload index {field}" in str(difference)


def test_the_plan_counts_ram_and_disk_apart(tmp_path, cone):
    with closing(wrap(plain_shard(tmp_path / "docs", cone(120, DIM)), tmp_path / "docs")) as opened:
        store = store_of(opened)
        alone, *_, rotated = store.assess(store.open(None).describe(), None, in_place=False).options
        assert plan(opened).rows == 120
    assert alone.ram["originals"] == rotated.disk["originals"] == 120 * DIM * 4
    graphs = {"graph": 120 * 64, "second graph": 120 * 64}
    parts = {"codes": 120 * 16, "side data": 0, "originals": 0, **graphs}
    assert rotated.ram.items() > parts.items()
    assert sum(rotated.disk.values()) > sum(alone.disk.values())
    assert any("Disk use grows" in notice for notice in rotated.notices)


def test_a_folder_of_local_mode(tmp_path, cone):
    vectors, address = cone(100, DIM), f"qdrant:{tmp_path}"
    with pytest.raises(InputError, match="local mode"):
        plan(address)
    assert not list(tmp_path.iterdir())
    with closing(QdrantClient(path=str(tmp_path))) as client:
        client.create_collection("docs", params(DIM))
        client.upsert("docs", points(vectors))
        with pytest.raises(InputError, match="open in another client"):
            plan(address)
    migrate(address, scores="centred", in_place=True)
    with closing(wrap(QdrantClient(path=str(tmp_path)))) as client:
        assert client.space("docs") is None
        assert cutover(client).ok
        space = client.space("docs")
        assert_exact(client.query_points("docs", vectors[0]).points, space, vectors[0], vectors)
    assert rollback(address).ok
    with closing(QdrantClient(path=str(tmp_path))) as client:
        client.upsert("docs", [m.PointStruct(id=500, vector=vectors[0].tolist())])
        assert len(client.retrieve("docs", [1], with_vectors=True)[0].vector) == DIM


def test_a_shard_finds_what_a_bare_one_wrote_and_indexed(tmp_path, fit, cone):
    listed = [qe.Point(row, vector) for row, vector in enumerate(cone(1500, DIM).tolist())]
    config = qe.EdgeConfig(
        qe.EdgeVectorParams(DIM, qe.Distance.Cosine),
        hnsw_config=qe.HnswIndexConfig(m=4, ef_construct=32, full_scan_threshold=10),
        optimizers=qe.EdgeOptimizersConfig(indexing_threshold=1, default_segment_number=1),
    )
    with closing(create_shard(tmp_path, config, space=fit())) as wrapped:
        wrapped.update(UpdateOperation.upsert_points(listed[150:]))
        wrapped.unwrapped.update(qe.UpdateOperation.upsert_points(listed[:150]))
        wrapped.optimize()
        for row, vector in enumerate(cone(1500, DIM)[:20].tolist()):
            query = qe.Query.Nearest(vector)
            assert wrapped.query(qe.QueryRequest(10, query=query))[0].id == row
            assert wrapped.search(qe.SearchRequest(query, 10))[0].id == row
