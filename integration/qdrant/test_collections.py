"""The Space's place in a collection: creating, losing, restoring and replacing it."""

import json
import threading

import numpy as np
import pytest
from qdrant_client import AsyncQdrantClient, QdrantClient
from qdrant_client import models as m

import meanbit
from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, assert_exact, our_names, points, upgraded
from meanbit import InputError, SpaceError
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.qdrant import downgrade, rebuild, repair, wrap
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored.companion import Companion
from meanbit.adapters.qdrant.wrapper import methods
from meanbit.migrate import cutover, migrate, rollback, status, verify


def stored_record(client, name):
    return client.get_collection(name).config.metadata["meanbit"]


@pytest.mark.parametrize("kind", [QdrantClient, AsyncQdrantClient])
def test_every_member_of_the_client_is_classified(kind):
    groups = [set(methods.INTERCEPTED), methods.PASSED, methods.REFUSED, {"migrate"}]
    members = [name for name in dir(kind(":memory:")) if not name.startswith("_")]
    assert sorted(name for group in groups for name in group) == members


def test_what_cannot_be_made_right_is_refused_by_name(fit):
    class Newer(QdrantClient):
        def search_anew(self):
            return

    client = wrap(Newer(":memory:"))
    client.create_collection("docs", params(DIM), space=fit("centred"))
    refusals = {
        "http": lambda: client.http,
        "grpc_points": lambda: client.grpc_points,
        "search_anew": lambda: client.search_anew(),
        "search_matrix_pairs": lambda: client.search_matrix_pairs("docs"),
        "search_matrix_offsets": lambda: client.search_matrix_offsets("docs"),
        "delete_vector_name": lambda: client.delete_vector_name("docs", ""),
        "metadata key": lambda: client.update_collection("docs", metadata={"meanbit": None}),
        "limit": lambda: client.query_points("docs", [1.0] * DIM, limit=10**9),
    }
    for named, attempt in refusals.items():
        with pytest.raises(InputError, match=named):
            attempt()
    with pytest.raises(TypeError, match="points"):
        client.upsert("docs")


@pytest.mark.parametrize(
    ("vectors", "settings", "message"),
    [
        (params(DIM + 1), {}, "49-d"),
        (params(DIM, "dot"), {}, "metric='dot'"),
        (m.VectorParams(size=DIM, distance="Manhattan"), {}, "Manhattan"),
        ({"a": params(DIM), "b": params(DIM)}, {}, "which `vector`"),
        ({}, {}, "no dense vector"),
        (params(DIM), {"codec": "allocated"}, 'Use codec "rotated"'),
    ],
)
def test_a_space_that_does_not_fit_leaves_no_trace(fit, vectors, settings, message):
    raw = QdrantClient(":memory:")
    with pytest.raises(InputError, match=message):
        wrap(raw).create_collection("docs", vectors, space=fit(**settings))
    assert not raw.get_collections().collections


def test_a_collection_looks_plain_and_takes_its_companion_with_it(engine, fit, cone):
    client, name = wrap(engine.client), engine.name()
    client.create_collection(name, params(DIM), metadata={"owner": "us"}, space=fit())
    config = client.get_collection(name).config
    assert (config.params.vectors.size, config.metadata) == (DIM, {"owner": "us"})
    assert len(json.dumps(stored_record(engine.client, name))) < 6 * DIM + 250
    assert [c.name for c in client.get_collections().collections if engine.prefix in c.name] == [
        name
    ]
    with pytest.raises(Exception, match="already exists"):
        client.create_collection(name, params(DIM), space=fit(seed=1))
    assert wrap(engine.client).space(name) == fit()
    assert client.delete_collection(name)
    assert not engine.client.collection_exists(f"{name}.meanbit")


def test_a_large_space_is_stored_in_parts(engine, fit, monkeypatch):
    monkeypatch.setattr(Companion, "max_text", 1000)
    _, name = upgraded(engine, fit())
    assert wrap(engine.client).space(name) == fit()


def spoil_metadata(change):
    def spoil(client, name):
        record = stored_record(client, name)
        client.update_collection(name, metadata={"meanbit": change(record)})

    return spoil


def spoil_companion(key, text):
    def spoil(client, name):
        fingerprint = stored_record(client, name)["active"]["fingerprint"]
        run_blocking(Companion(Api(client), name).write({key.format(fingerprint): text}))

    return spoil


def with_entry(**fields):
    return spoil_metadata(lambda record: {**record, "active": {**record["active"], **fields}})


DAMAGE = {
    "erased metadata": spoil_metadata(lambda _: None),
    "text for metadata": spoil_metadata(lambda _: "nonsense"),
    "another collection's metadata": with_entry(fingerprint="0" * 32),
    "another mean": with_entry(mean="AAAA"),
    "other scores": with_entry(scores="original"),
    "absurd tuning": with_entry(candidates=10**12),
    "no companion": lambda client, name: client.delete_collection(f"{name}.meanbit"),
    "a spoilt part": spoil_companion("space/{}/0", "AAAA"),
    "an absurd count of parts": spoil_companion("space/{}", "9" * 12),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_an_error_until_it_is_rebuilt(engine, fit, cone, damage):
    vectors, space = cone(80, DIM), fit("centred")
    _, name = upgraded(engine, space, vectors)
    DAMAGE[damage](engine.client, name)
    client = wrap(engine.client)
    for attempt in (
        lambda: client.query_points(name, vectors[0]),
        lambda: client.upsert(name, points(vectors, 500)),
    ):
        with pytest.raises(SpaceError, match=r"rebuild\(client"):
            attempt()
    rebuilt = rebuild(client, name)
    assert (rebuilt == space) == ("part" not in damage and "companion" not in damage)
    assert our_names(engine.client, name) == [f"meanbit-{rebuilt.fingerprint}"]
    assert rebuilt.scores == "centred" and client.count(name).count == 80
    assert_exact(client.query_points(name, vectors[0]).points, rebuilt, vectors[0], vectors)


def test_with_nothing_left_rebuild_asks_for_scores_or_a_space(engine, fit, cone):
    _, name = upgraded(engine, fit(), cone(80, DIM))
    for damage in ("erased metadata", "no companion"):
        DAMAGE[damage](engine.client, name)
    with pytest.raises(InputError, match="scores="):
        rebuild(engine.client, name)
    assert rebuild(engine.client, name, space=fit()) == wrap(engine.client).space(name) == fit()


def test_a_newer_format_is_left_alone(engine, fit):
    _, name = upgraded(engine, fit())
    spoil_metadata(lambda record: {**record, "version": 3})(engine.client, name)
    for attempt in (wrap(engine.client).space, lambda each: rebuild(engine.client, each)):
        with pytest.raises(SpaceError, match="Upgrade meanbit"):
            attempt(name)


def test_a_long_lived_wrapper_follows_a_refit_and_a_rollback(engine, fit, cone):
    vectors = cone(120, DIM)
    reader, name = upgraded(engine, fit("centred"), vectors[:100], refresh=1e9)
    writer, batcher = (wrap(engine.client, refresh=1e9) for _ in range(2))
    for each in (reader, writer, batcher):
        assert each.space(name) == fit("centred")
    new = fit("centred", seed=1)
    migrate(engine.client, name, scores="centred", in_place=True, space=new)
    cutover(engine.client, name)

    writer.upload_points(name, iter(points(vectors[100:110], 100)))
    batcher.upsert(name, points(vectors[110:], 110), wait=False)
    assert repair(engine.client, name, everything=True) == 0
    assert_exact(reader.query_points(name, vectors[0]).points, new, vectors[0], vectors)
    rollback(engine.client, name)
    (reply,) = batcher.query_batch_points(
        name, [m.QueryRequest(query=vectors[0].tolist())], on_error="fail_query"
    )
    assert_exact(reply.points, fit("centred"), vectors[0], vectors)


def test_an_alias_is_followed_to_its_companion(engine, fit, cone):
    vectors, alias = cone(30, DIM), engine.name()
    client = wrap(engine.client, refresh=1e9)
    for space in (fit("centred"), fit("centred", seed=1)):
        _, name = upgraded(engine, space, vectors)
        change = m.CreateAlias(collection_name=name, alias_name=alias)
        engine.client.update_collection_aliases([m.CreateAliasOperation(create_alias=change)])
        assert_exact(client.query_points(alias, vectors[0]).points, space, vectors[0], vectors)


def test_the_clients_own_migrate_copies_without_centring_twice(fit, cone):
    source, target = (wrap(QdrantClient(":memory:")) for _ in range(2))
    space, vectors = fit("centred"), cone(30, DIM)
    source.create_collection("docs", params(DIM), space=space)
    source.upsert("docs", points(vectors))
    with pytest.raises(InputError, match="wrapped source"):
        source.unwrapped.migrate(target, ["docs"])
    source.migrate(target, ["docs"])
    assert_exact(target.query_points("docs", vectors[0]).points, space, vectors[0], vectors)


def test_prefetch_scores_and_lookups_show_nothing_of_ours(fit, cone):
    client, vectors = wrap(QdrantClient(":memory:")), cone(30, DIM)
    client.create_collection("docs", params(DIM), space=fit())
    client.upsert("docs", points(vectors))
    query = vectors[0].tolist()
    assert client.query_points("docs", query, with_prefetch_scores=True).points[0].prefetch is None
    nested = client.query_points(
        "docs", query, prefetch=m.Prefetch(query=query), with_prefetch_scores=True
    )
    assert nested.points[0].prefetch == [m.PrefetchResult(score=nested.points[0].prefetch[0].score)]
    lookup = m.WithLookup(collection="docs", with_vectors=True)
    for group in client.query_points_groups("docs", "group", query, with_lookup=lookup).groups:
        np.testing.assert_allclose(group.lookup.vector, vectors[group.id], atol=1e-6)
    assert len(client.search_matrix_pairs("docs", sample=4, limit=2).pairs) == 8


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_a_stream_is_searchable_at_once_and_encoded_when_it_freezes(engine, cone, scores):
    pending = meanbit.PendingSpace(DIM, scores=scores, codec="rotated", min_rows=100, max_rows=200)
    client, name = upgraded(engine, pending)
    vectors = cone(260, DIM)
    client.upsert(name, points(vectors[:50]))
    with pytest.raises(InputError, match="NaN"):
        client.upsert(name, points(vectors[:1] * np.nan, 900))
    assert client.space(name) is None
    assert wrap(engine.client).query_points(name, vectors[7]).points[0].id == 7
    for start in range(50, 260, 30):
        client.upsert(name, points(vectors[start : start + 30], start))
    space = wrap(engine.client).space(name)
    assert space.scores == scores and repair(client, name, everything=True) == 0
    assert_exact(client.query_points(name, vectors[7]).points, space, vectors[7], vectors)


def test_writers_that_race_to_freeze_end_in_one_space(real_engine, cone, monkeypatch):
    pending = meanbit.PendingSpace(DIM, scores="centred", codec=None, min_rows=50, max_rows=50)
    _, name = upgraded(real_engine, pending)
    vectors, both_fitted, fitted = cone(120, DIM), threading.Barrier(2, timeout=30), []

    def fit_and_wait(_, sample):
        fitted.append(
            meanbit.fit(cone(60, DIM, threading.get_ident()), scores="centred", codec=None)
        )
        both_fitted.wait()
        return fitted[both_fitted.wait()]

    monkeypatch.setattr(meanbit.PendingSpace, "fit", fit_and_wait)
    writers = [wrap(real_engine.client) for _ in range(2)]
    threads = [
        threading.Thread(target=each.upsert, args=(name, points(vectors[at : at + 60], at)))
        for each, at in zip(writers, (0, 60), strict=True)
    ]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    (space,) = {each.space(name) for each in writers}
    assert len(set(fitted)) == 2 and space in fitted
    assert len(our_names(real_engine.client, name)) == 1
    assert repair(real_engine.client, name, everything=True) == 0


@pytest.mark.parametrize("metric", ["cosine", "euclid"])
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_the_monitor_sees_writes_and_scores(fit, cone, scores, metric):
    alarms, seen = [], []

    class Watching(meanbit.DriftMonitor):
        def observe_results(self, space, scores, *, source=""):
            seen.append(scores)

    space, vectors = fit(scores, metric), cone(500, DIM, 3)
    client = wrap(QdrantClient(":memory:"), monitor=Watching(alarms.append))
    client.create_collection("docs", params(DIM, metric), space=space)
    client.upsert("docs", points(vectors))
    client.query_points("docs", vectors[0], limit=3)
    np.testing.assert_allclose(
        seen, [-np.sort(-space.score(vectors[0], vectors)[0])[:3]], atol=1e-4
    )
    assert not alarms
    client.upload_collection("docs", vectors[:, ::-1])
    assert [alarm.source for alarm in alarms] == ["docs"]


def test_downgrade_leaves_a_plain_collection_whatever_its_history(engine, cone):
    client, name, vectors = wrap(engine.client), engine.name(), cone(100, DIM)
    client.create_collection(name, params(DIM))
    client.upsert(name, points(vectors))
    migrate(client, name, scores="original", in_place=True)
    cutover(client, name)
    migrate(client, name, scores="centred", in_place=True)
    assert "downgrade(client" in rollback(client, name).notices[0]
    assert client.space(name).scores == "original"
    for _ in range(2):
        downgrade(client, name)
        assert client.space(name) is None and not our_names(engine.client, name)
    assert not engine.client.get_collection(name).config.metadata
    assert client.query_points(name, vectors[7]).points[0].id == 7
    assert client.count(name).count == 100


@pytest.mark.parametrize("cut_over", [False, True])
def test_a_migration_in_place_notices_that_its_vector_is_gone(engine, cone, cut_over):
    client, name = wrap(engine.client), engine.name()
    client.create_collection(name, params(DIM))
    client.upsert(name, points(cone(100, DIM)))
    migrate(client, name, scores="original", in_place=True)
    if cut_over:
        cutover(client, name)
    downgrade(client, name)
    assert "To start again" in status(client, name).next_step
    for step in verify, cutover:
        with pytest.raises(InputError, match="no longer has the vector"):
            step(client, name)
    assert not our_names(engine.client, name)
    migrate(client, name, scores="original", in_place=True)
    assert cutover(client, name).ok and client.space(name) is not None


def test_a_stream_takes_the_collections_metric_and_a_codec_that_qdrant_can_use(engine, cone):
    client, name = wrap(engine.client), engine.name()
    pending = meanbit.PendingSpace(DIM, scores="original", min_rows=50, max_rows=50)
    client.create_collection(name, params(DIM, "euclid"), space=pending)
    client.upsert(name, points(cone(60, DIM)))
    assert (client.space(name).metric, client.space(name).codec) == ("euclid", "rotated")
