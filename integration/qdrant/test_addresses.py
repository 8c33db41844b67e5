"""Names, addresses and versions that a migration refuses, and failures that it waits out."""

import pytest
from qdrant_client import models as m

from integration.qdrant.engines import equals, params
from integration.qdrant.relay import failure
from integration.qdrant.samples import DIM, aliased, our_names, points, upgraded
from meanbit import InputError
from meanbit.adapters.qdrant import downgrade, wrap
from meanbit.adapters.qdrant.stored import schema
from meanbit.migrate import cutover, migrate, plan, rollback, verify
from meanbit.migrate.runtime import pace


def pose_as(engine, version, monkeypatch):
    info = m.VersionInfo(title="qdrant", version=version)
    monkeypatch.setattr(engine.client, "info", lambda: info)


def test_an_older_server_is_told_which_version_it_needs(bridge, fit, cone, monkeypatch):
    source, _ = aliased(bridge, cone(100, DIM))
    pose_as(bridge, "1.16.3", monkeypatch)
    with pytest.raises(InputError, match=r"runs Qdrant 1\.16\.3.*needs 1\.17"):
        wrap(bridge.client).create_collection("new", params(DIM), space=fit())
    pose_as(bridge, "1.18.3", monkeypatch)
    with pytest.raises(InputError, match=r"needs 1\.19"):
        migrate(bridge.client, source, scores="original", in_place=True)
    assert [each.name for each in bridge.client.get_collections().collections] == [source]


def test_no_vector_is_deleted_on_a_server_that_could_lose_points(bridge, cone, monkeypatch):
    raw, (source, _) = bridge.client, aliased(bridge, cone(100, DIM))
    migrate(raw, source, scores="original", in_place=True)
    pose_as(bridge, "1.18.3", monkeypatch)
    for step in rollback, downgrade:
        with pytest.raises(InputError, match=r"needs 1\.19"):
            step(raw, source)
        assert our_names(raw, source) and wrap(raw).space(source)


def test_a_collections_own_name_is_never_replaced(real_engine, cone):
    raw, name, vectors = real_engine.client, real_engine.name(), cone(100, DIM)
    raw.create_collection(name, params(DIM))
    raw.upsert(name, points(vectors))
    migrate(raw, name, scores="original", to=real_engine.name())
    with pytest.raises(InputError, match=f"such as '{name}-live'"):
        cutover(raw, name, alias=name)
    assert f"Make applications use '{name}-live'" in " ".join(cutover(raw, name).notices)
    wrap(raw).upsert(f"{name}-live", points(vectors[:1], 500))
    assert rollback(raw, name).ok
    assert raw.count(name).count == raw.count(f"{name}-live").count == 101


@pytest.mark.parametrize("name", ["a\\b", "a?b", "docs.meanbit", "x" * 300])
def test_a_name_that_would_change_the_url_is_refused(bridge, cone, name):
    source, _ = aliased(bridge, cone(30, DIM))
    with pytest.raises(InputError, match="name"):
        migrate(bridge.client, source, scores="original", to=name)


@pytest.mark.parametrize(
    "address", ["http://me:swordfish@host", "http://host?api-key=swordfish", "me:swordfish@host"]
)
def test_a_key_in_an_address_is_refused_and_not_shown(address, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("it tried to connect"))
    with pytest.raises(InputError) as refusal:
        plan(f"qdrant:{address}")
    assert "swordfish" not in repr(refusal.value)


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_under_strict_mode_every_search_stage_names_the_tenant(
    bridge, fit, cone, scores, monkeypatch
):
    """The server that we test on is older than this setting."""
    strict = m.StrictModeConfigOutput(enabled=True, require_tenant_filter=True)
    monkeypatch.setattr(schema, "limits_of", lambda _: strict)
    vectors = cone(40, DIM)
    client, name = upgraded(bridge, fit(scores), vectors)
    bridge.client.upsert(name, points(vectors)[30:])
    only = m.Filter(must=equals("half", 1).must, should=equals("group", 3).must)
    assert {hit.id for hit in client.query_points(name, 3, query_filter=only).points} == {17, 31}
    stages = bridge.client._client.sent[-1:]
    for stage in stages:
        stages += [each for each in stage.prefetch or () if each.query]
        assert equals("half", 1).must[0] in stage.filter.must
    with pytest.raises(InputError, match="require_tenant_filter"):
        plan(bridge.client, name)


def test_overload_and_oversized_batches_are_waited_out(relay, relayed, cone, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_WAIT", 0.0)
    (source, _), target = aliased(relayed, cone(200, DIM)), relayed.name()
    overloads = iter([failure(503, "busy"), failure(408, "slow"), failure(500, "no replica")])

    def refuse(request):
        if request[:2] != ("PUT", f"/collections/{target}/points"):
            return None
        too_large = failure(400, "Payload error: JSON payload is larger than allowed")
        return too_large if len(request.body["points"]) > 30 else next(overloads, None)

    relay.intercept = refuse
    report = migrate(f"qdrant:{relay.url}", source, scores="original", to=target)
    assert report.retries >= 3 and verify(f"qdrant:{relay.url}", source, to=target).ok
