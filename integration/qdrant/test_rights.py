"""API keys, and tokens that reach only some collections or aliases."""

import base64
import hmac
import json
from contextlib import ExitStack, closing

import pytest
from qdrant_client import models as m

from integration.qdrant.samples import DIM, aliased, assert_exact, assert_same, points, upgraded
from meanbit import InputError, SpaceError
from meanbit.adapters.qdrant import repair, wrap
from meanbit.migrate import cutover, migrate, plan, rollback


def token_for(node, rights):
    """A JSON web token, signed with the node's own key."""

    def text(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    access = [{"collection": name, "access": right} for name, right in rights.items()]
    parts = {"alg": "HS256", "typ": "JWT"}, {"access": access}
    signed = b".".join(text(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + text(hmac.digest(node.key.encode(), signed, "sha256"))).decode()


@pytest.fixture
def holder(keyed):
    """holder({name: right}): a client with a token for just those names."""
    with ExitStack() as stack:

        def connect(rights):
            token = token_for(keyed.server, rights)
            client = keyed.server.client(grpc=keyed.kind == "grpc", api_key=token)
            return stack.enter_context(closing(client))

        yield connect


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
@pytest.mark.parametrize("keyed", ["rest"], indirect=True)
def test_an_address_takes_its_key_from_the_environment(keyed, cone, monkeypatch):
    (source, _), address = aliased(keyed, cone(100, DIM)), f"qdrant:{keyed.server.url}"
    monkeypatch.setenv("QDRANT_API_KEY", "wrong")
    with pytest.raises(InputError, match="QDRANT_API_KEY"):
        plan(address, source)
    monkeypatch.setenv("QDRANT_API_KEY", keyed.server.key)
    report = migrate(address, source, scores="original", to=keyed.name())
    assert report.changes.total == 100 and keyed.server.key not in repr(report)


def test_a_token_without_the_manage_right_cannot_start_a_migration(keyed, holder, cone):
    (source, _), target = aliased(keyed, cone(100, DIM)), keyed.name()
    for where in {"to": target}, {"in_place": True}:
        with pytest.raises(InputError, match="manage right"):
            migrate(holder({source: "rw"}), source, scores="original", **where)
    assert not keyed.client.get_collection(source).config.metadata


@pytest.mark.parametrize("scores", ["original", "centred"])
@pytest.mark.parametrize("by_alias", [False, True])
def test_a_token_that_may_read_the_companion_uses_the_space(keyed, holder, cone, scores, by_alias):
    vectors, target = cone(110, DIM), keyed.name()
    source, alias = aliased(keyed, vectors[:100])
    name, owner = (alias, target) if by_alias else (source, source)
    where = {"to": target} if by_alias else {"in_place": True}
    app = wrap(holder({name: "rw", f"{owner}.meanbit": "r"}), refresh=0)
    migrate(keyed.client, name, scores=scores, **where)
    cutover(keyed.client, name)
    app.upsert(name, points(vectors[100:], 100))
    space = wrap(keyed.client).space(name)
    assert app.space(name) == space and repair(keyed.client, name) == 0
    assert_exact(app.query_points(name, vectors[105]).points, space, vectors[105], vectors)


@pytest.mark.usefixtures("falls_back")
@pytest.mark.parametrize("by_alias", [False, True])
def test_a_token_for_one_name_alone_outlasts_a_migration(keyed, holder, cone, by_alias, caplog):
    vectors, raw = cone(110, DIM), keyed.client
    name = aliased(keyed, vectors[:100])[by_alias]
    app = wrap(holder({name: "rw"}), refresh=0)
    where = {"to": keyed.name()} if by_alias else {"in_place": True}
    migrate(raw, name, scores="original", **where)
    cutover(raw, name)
    app.upsert(name, points(vectors[100:105], 100))
    app.update_vectors(name, [m.PointVectors(id=1, vector=vectors[105].tolist())])
    moved = {"points": [{"id": 2, "vector": {"": vectors[106].tolist()}}]}
    app.batch_update_points(name, [m.UpdateVectorsOperation(update_vectors=moved)])
    app.delete_vectors(name, [""], [3])
    for row in 3, 102, 105, 106:
        expected = raw.query_points(name, vectors[row]).points
        for client in app, wrap(raw):
            assert_same(client.query_points(name, vectors[row]).points, expected)
    assert repair(raw, name) == 7 and repair(raw, name, everything=True) == 0
    assert "read access" in caplog.text
    assert rollback(raw, name).ok and app.query_points(name, vectors[105]).points[0].id == 1


def test_centred_scores_name_the_right_that_a_token_lacks(keyed, holder, fit, cone):
    vectors = cone(30, DIM)
    _, name = upgraded(keyed, fit("centred"), vectors)
    with pytest.raises(SpaceError, match=f"read access to '{name}.meanbit'"):
        wrap(holder({name: "rw"})).query_points(name, vectors[0])
