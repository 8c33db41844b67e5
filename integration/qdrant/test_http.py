"""The client's HTTP path, and `qdrant:` addresses, against the bridge behind REST routes."""

import asyncio

import pytest
from qdrant_client import AsyncQdrantClient
from qdrant_client import models as m

from integration.qdrant.engines import equals, params
from integration.qdrant.samples import DIM, assert_exact, points
from meanbit import InputError
from meanbit.adapters.qdrant import repair, wrap
from meanbit.migrate import cutover, migrate, plan, rollback, status, verify
from meanbit.migrate.runtime import pace


@pytest.fixture
def source(remote, cone):
    remote.create_collection("docs", params(DIM))
    remote.upsert("docs", points(cone(200, DIM)))
    return cone(200, DIM)


def test_a_query_is_one_request_and_writes_are_awaited(front, remote, fit, cone):
    client, vectors = wrap(remote, refresh=1e9), cone(40, DIM)
    client.create_collection("docs", params(DIM), space=fit())
    client.upload_collection("docs", vectors, ids=range(40))
    assert front.requests[-1][2]["wait"] == ["true"]
    front.requests.clear()
    assert_exact(client.query_points("docs", vectors[0]).points, fit(), vectors[0], vectors)
    assert len(front.requests) == 1


def test_the_asynchronous_client_uploads_from_inside_its_loop(front, fit, cone):
    space, vectors = fit("centred"), cone(40, DIM)

    async def session():
        raw = AsyncQdrantClient(url=front.url, check_compatibility=False)
        await wrap(raw).create_collection("docs", params(DIM), space=space)
        client = wrap(raw)
        client.upload_points("docs", iter(points(vectors)))
        reply = await client.query_points("docs", vectors[0])
        assert status(client, "docs").phase and repair(client, "docs") == 0
        await client.close()
        return reply.points

    assert_exact(asyncio.run(session()), space, vectors[0], vectors)


def test_an_older_server_is_told_which_version_it_needs(front, remote, source, fit):
    front.version = "1.16.3"
    with pytest.raises(InputError, match=r"runs Qdrant 1\.16\.3.*needs 1\.17"):
        wrap(remote).create_collection("new", params(DIM), space=fit())
    front.version = "1.17.0"
    with pytest.raises(InputError, match=r"needs 1\.18"):
        migrate(remote, "docs", scores="original", in_place=True)
    assert [each.name for each in remote.get_collections().collections] == ["docs"]


def test_strict_modes_limits_are_kept(front, remote, fit, cone):
    limits = {"max_query_limit": 60, "search_max_oversampling": 3, "upsert_max_batchsize": 25}
    strict = m.StrictModeConfig(enabled=True, **limits)
    remote.create_collection("docs", params(DIM), strict_mode_config=strict)
    remote.upload_points("docs", points(cone(100, DIM)), batch_size=25)
    migrate(remote, "docs", scores="centred", codec="rotated", to="new")
    assert verify(remote, "docs", to="new").ok and front.strict["new"] == front.strict["docs"]
    assert len(wrap(remote).query_points("new", cone(1, DIM)[0]).points) == 10
    (scan,) = front.requests[-1][3]["prefetch"]
    assert (scan["limit"], scan["params"]["quantization"]["oversampling"]) == (60, 3)
    for _, _, _, body in front.requests:
        assert (body or {}).get("limit", 0) <= 60 and len((body or {}).get("points", ())) <= 25


@pytest.mark.parametrize("scores", ["original", "centred"])
def test_under_strict_mode_every_search_stage_names_the_tenant(front, remote, fit, cone, scores):
    client, vectors = wrap(remote), cone(40, DIM)
    strict = m.StrictModeConfig(enabled=True, require_tenant_filter=True)
    client.create_collection("docs", params(DIM), strict_mode_config=strict, space=fit(scores))
    client.upsert("docs", points(vectors))
    remote.upsert("docs", points(vectors)[30:])
    front.requests.clear()
    only = m.Filter(must=equals("half", 1).must, should=equals("group", 3).must)
    assert {hit.id for hit in client.query_points("docs", 3, query_filter=only).points} == {17, 31}
    stages = [body for _, path, _, body in front.requests if path.endswith(("query", "scroll"))]
    for stage in stages:
        stages += [each for each in stage.get("prefetch", ()) if "query" in each]
        assert {"key": "half", "match": {"value": 1}} in stage["filter"]["must"]
    assert len(stages) >= 3
    with pytest.raises(InputError, match="require_tenant_filter"):
        plan(remote)


@pytest.mark.parametrize("in_place", [False, True])
def test_shard_keys_travel_with_their_points(front, remote, cone, in_place):
    remote.create_collection("docs", params(DIM), sharding_method="custom")
    everyone = points(cone(90, DIM))
    for key, shards, part in ("eu", 2, everyone[:60]), (7, 1, everyone[60:]):
        remote.create_shard_key("docs", key, shards_number=shards)
        remote.upsert("docs", part, shard_key_selector=key)
    to = {} if in_place else {"to": "new"}
    migrate(remote, "docs", scores="original", in_place=in_place, **to)
    remote.upsert("docs", everyone[:1], shard_key_selector=7)
    remote.delete("docs", [1], shard_key_selector="eu")
    assert not verify(remote, "docs", **to).ok
    assert cutover(remote, "docs", **to).ok
    target = to.get("to", "docs")
    assert front.shard_keys[target] == {"eu": 2, 7: 1}
    keys = {point.id: point.shard_key for point in remote.scroll(target, limit=100)[0]}
    assert keys == {0: 7} | {row: "eu" if row < 60 else 7 for row in range(2, 90)}


def test_overload_and_oversized_batches_are_waited_out(front, source, monkeypatch):
    monkeypatch.setattr(pace, "FIRST_WAIT", 0.0)
    overloads = iter([(503, "busy"), (408, "slow")])

    def refuse(method, path, body):
        if (method, path) != ("PUT", "/collections/new/points"):
            return None
        too_large = 400, "Payload error: JSON payload is larger than allowed"
        return too_large if len(body["points"]) > 30 else next(overloads, None)

    front.intercept = refuse
    report = migrate(f"qdrant:{front.url}", "docs", scores="original", to="new")
    assert report.retries >= 3 and verify(f"qdrant:{front.url}", "docs", to="new").ok


def test_a_collections_own_name_is_never_replaced(remote, source):
    migrate(remote, "docs", scores="original", to="new")
    with pytest.raises(InputError, match="such as 'docs-live'"):
        cutover(remote, "docs", alias="docs")
    assert "Make applications use 'docs-live'" in " ".join(cutover(remote, "docs").notices)
    wrap(remote).upsert("docs-live", points(source[:1], 500))
    assert rollback(remote, "docs").ok
    assert [each.collection_name for each in remote.get_aliases().aliases] == ["docs"]
    assert remote.count("docs").count == 201


def test_a_key_is_used_and_never_shown(front, source, monkeypatch):
    front.key, address = "swordfish", f"qdrant:{front.url}"
    with pytest.raises(InputError, match="QDRANT_API_KEY"):
        plan(address)
    monkeypatch.setenv("QDRANT_API_KEY", front.key)
    with pytest.warns(UserWarning, match="insecure"):
        shown = [plan(address), migrate(address, scores="original", to="new")]
    for url in (
        address.replace("//", "//me:swordfish@"),
        f"{address}?api-key=swordfish",
        "qdrant:me:swordfish@host",
    ):
        with pytest.raises(InputError) as refusal:
            plan(url)
        shown.append(refusal.value)
    assert "swordfish" not in repr([shown, front.requests])


def test_a_key_without_the_manage_right_is_refused_before_any_write(front, source):
    front.intercept = lambda method, path, body: (
        (403, "Forbidden") if path == "/snapshots" else None
    )
    front.requests.clear()
    with pytest.raises(InputError, match="manage right"):
        migrate(f"qdrant:{front.url}", "docs", scores="original", to="new")
    assert "PUT" not in {method for method, *_ in front.requests}


@pytest.mark.parametrize("name", ["../other", "a/b", "a?b", "docs.meanbit", "x" * 300])
def test_a_name_that_would_change_the_url_is_refused(remote, source, name):
    with pytest.raises(InputError, match="name"):
        migrate(remote, "docs", scores="original", to=name)


def test_one_id_under_two_shard_keys_stops_a_copy(front, remote, cone, monkeypatch):
    remote.create_collection("docs", params(DIM), sharding_method="custom")
    remote.create_shard_key("docs", "eu")
    remote.upsert("docs", points(cone(90, DIM)), shard_key_selector="eu")
    # A server counts such a point once for each key, and lists it once in all.
    monkeypatch.setattr(front.bridge, "count", lambda *_: m.CountResult(count=91))
    with pytest.raises(InputError, match="same id under several shard keys"):
        migrate(remote, "docs", scores="original", to="new")
