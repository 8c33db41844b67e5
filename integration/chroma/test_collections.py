"""Creating, opening and changing collections, and where their Space is kept."""

import base64
import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import chromadb
import numpy as np
import pytest
from chromadb.api.async_client import AsyncClient
from chromadb.api.client import Client
from chromadb.api.models.AsyncCollection import AsyncCollection
from chromadb.errors import ChromaError, NotFoundError
from pydantic import create_model

import meanbit
from integration.chroma import support
from integration.chroma.support import assert_exact, names
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma import WrappedClient, wrap
from meanbit.adapters.chroma.api import Api
from meanbit.adapters.chroma.wrapper.binding import opened
from meanbit.adapters.chroma.wrapper.client import PASSED
from meanbit.core.analysis.drift import DriftMonitor
from meanbit.core.errors import InputError, SpaceError


def afresh(plain):
    """A wrapper that remembers nothing, as in a new process."""
    client = wrap(plain)
    opened(client._api).clear()
    return client


def companion(plain, collection):
    return plain.get_collection(f"meanbit-space-{collection.id.hex}")


def test_nothing_of_ours_shows(plain, space):
    client = wrap(plain)
    settings = {"metadata": {"owner": "me", "hnsw:space": "cosine", "hnsw:M": 24}}
    docs, native = (
        client.create_collection("docs", space=space, **settings),
        client.create_collection("native", **settings),
    )
    assert docs.metadata == native.metadata == settings["metadata"]
    assert docs.configuration_json == native.configuration_json
    assert docs.schema.serialize_to_json() == native.schema.serialize_to_json()
    assert {each.name: each.metadata for each in client.list_collections()} == dict.fromkeys(
        ["docs", "native"], settings["metadata"]
    )
    assert len(client.list_collections(limit=5, offset=1)) == 1
    assert client.count_collections() == 2
    assert (docs.space, native.space) == (space, None)
    assert client.get_collection_by_id(docs.id).space == wrap(plain.get_collection("docs")).space
    client.delete_collection("docs")
    assert [each.name for each in plain.list_collections()] == ["native"]
    with pytest.raises(NotFoundError):
        docs.query(space.mean)


def test_a_plain_collection_passes_through(plain, rows):
    docs = wrap(plain).get_or_create_collection("docs", metadata={"a": 1})
    docs.add(["a"], rows[:1], [{"~mb0": "mine"}])
    docs.modify(name="renamed", metadata={"b": 2})
    bare = plain.get_collection("renamed")
    assert bare.metadata == docs.metadata == {"b": 2}
    assert bare.query(rows[:1]) == docs.query(rows[:1])
    assert plain.count_collections() == 1


def test_a_wrapper_passes_class_checks_and_can_be_copied(plain, spaces, rows):
    fields = {"client": (Client, ...), "docs": (chromadb.Collection, ...)}
    model = create_model("Options", __config__={"arbitrary_types_allowed": True}, **fields)
    client = wrap(plain)
    given = model(client=client, docs=client.create_collection("docs", space=spaces["compact"]))
    assert given.client is client is wrap(client) and isinstance(client, chromadb.ClientAPI)
    copy.copy(given.docs).add(["a"], rows[0])
    assert copy.copy(client).get_collection("docs").query(rows[0])["ids"] == [["a"]]


def test_modify_cannot_lose_the_space(plain, space, rows, queries):
    docs = wrap(plain).create_collection("docs", metadata={"a": 1}, space=space)
    docs.add(names(90), rows[:90])
    docs.modify(name="renamed", metadata={"b": 2}, configuration={"hnsw": {"ef_search": 150}})
    stored = plain.get_collection("renamed").metadata
    assert (docs.metadata, stored["meanbit:space"]) == ({"b": 2}, space.fingerprint)
    mean = "".join(stored[key] for key in sorted(stored) if key.startswith("meanbit:mean"))
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(mean), "<f4"), space.mean)
    for bad in ({"meanbit:space": "x"}, {"list": [1]}):
        with pytest.raises(InputError):
            docs.modify(metadata=bad)

    plain.get_collection("renamed").modify(name="again", metadata={"c": 3})
    docs = afresh(plain).get_collection("again")
    assert docs.metadata == {"c": 3}
    assert_exact(docs.query(queries), space, queries, rows[:90], 10)


@pytest.mark.parametrize("harm", ["companion", "head", "part", "bytes", "origin"])
def test_a_damaged_space_is_refused_and_can_be_stored_again(plain, spaces, rows, queries, harm):
    space = spaces["compact"]
    docs = wrap(plain).create_collection("docs", space=space)
    docs.add(names(50), rows[:50])
    notes, part = companion(plain, docs), f"part:{space.fingerprint}:0"
    if harm == "companion":
        plain.delete_collection(notes.name)
    elif harm == "bytes":
        text = notes.get(part)["metadatas"][0]["1"]
        notes.update([part], metadatas=[{"1": text[::-1]}])
    else:
        notes.delete([{"head": "space", "part": part, "origin": "origin"}[harm]])
    with pytest.raises(SpaceError, match="get_or_create_collection"):
        afresh(plain).get_collection("docs")
    with pytest.raises(SpaceError):
        afresh(plain).list_collections()[0].add(["x"], rows[:1])
    with pytest.raises(SpaceError):
        afresh(plain).get_or_create_collection("docs", space=spaces["centred"])
    docs = afresh(plain).get_or_create_collection("docs", space=space)
    assert_exact(docs.query(queries), space, queries, rows[:50], 10)


def test_a_newer_format_and_foreign_metadata_are_refused(plain, spaces):
    one, two = (wrap(plain).create_collection(name, space=space) for name, space in spaces.items())
    plain.get_collection(one.name).modify(metadata=plain.get_collection(two.name).metadata)
    with pytest.raises(SpaceError, match="different Space"):
        afresh(plain).get_collection(one.name)
    companion(plain, two).update(["origin"], metadatas=[{"0": '{"format": 3}'}])
    with pytest.raises(SpaceError, match="Upgrade meanbit"):
        afresh(plain).get_collection(two.name)


def test_creation_refuses_what_cannot_work_and_leaves_nothing(plain, spaces):
    client, space = wrap(plain), spaces["compact"]
    client.create_collection("plain")
    client.create_collection("docs", space=space)
    before = plain.count_collections()
    with pytest.raises(ChromaError, match="already exists"):
        client.create_collection("docs", space=space)
    with pytest.raises(SpaceError, match="different Space"):
        client.get_or_create_collection("docs", space=spaces["centred"])
    with pytest.raises(InputError, match="meanbit migrate"):
        client.get_or_create_collection("plain", space=space)
    with pytest.raises(InputError, match="metric='euclid'"):
        client.create_collection("new", metadata={"hnsw:space": "l2"}, space=space)
    with pytest.raises(ChromaError, match="3-512 characters"):
        client.create_collection("x", space=space)
    with pytest.raises(InputError, match=r"meanbit\.fit"):
        client.create_collection("new", space="cosine")
    assert plain.count_collections() == before


def test_a_users_schema_is_kept(plain, space):
    schema = chromadb.Schema().delete_index(chromadb.IntInvertedIndexConfig(), key="n")
    docs = wrap(plain).create_collection("docs", schema, space=space)
    assert not docs.schema.keys["n"].int_value.int_inverted_index.enabled
    assert docs.configuration["hnsw"]["space"] == "cosine"


def test_racing_creators_share_one_collection(connect, spaces):
    clients = [wrap(connect()) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(
            lambda c: c.get_or_create_collection("docs", space=spaces["compact"]), clients
        )
        assert len({each.id for each in made}) == 1
    assert connect().count_collections() == 2


def test_copying_the_folder_copies_everything(tmp_path, space, rows, queries):
    with wrap(support.embedded(tmp_path / "one")) as client:
        client.create_collection("docs", space=space).add(names(90), rows[:90])
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    with wrap(support.embedded(tmp_path / "two")) as client:
        assert_exact(client.get_collection("docs").query(queries), space, queries, rows[:90], 10)


def test_calls_that_would_bypass_the_space_are_refused_by_name(plain, space):
    docs = wrap(plain).create_collection("docs", space=space)
    with pytest.raises(InputError, match=r"search\(\)"):
        docs.search(chromadb.Search())
    with pytest.raises(InputError, match=r"fork\(\)"):
        docs.fork("copy")
    with pytest.raises(InputError, match=r"attach_function\(\)"):
        docs.attach_function("statistics", "name", "out")


def test_every_public_method_of_chroma_is_classified():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    unrelated = {
        "create",
        "from_system",
        "from_system_async",
        "get_chroma_cloud_api_key_from_clients",
    }
    assert public(Client) | public(AsyncClient) <= public(WrappedClient) | PASSED | unrelated
    assert (public(chromadb.Collection) | public(AsyncCollection)) == {
        *("add", "upsert", "update", "delete", "get", "peek", "query", "modify"),
        *("search", "fork", "attach_function"),
        *("count", "fork_count", "get_indexing_status", "get_attached_function", "detach_function"),
        *("id", "name", "metadata", "configuration", "configuration_json", "schema", "get_model"),
        *("tenant", "database"),
    }


def test_chroma_clouds_quotas_hold_at_1536_dimensions(plain, layout, cone, monkeypatch):
    vectors = cone(400, 1536)
    space = meanbit.fit(
        vectors[:50], scores="centred", codec={"compact": "rotated"}.get(layout), rotation="random"
    )
    monkeypatch.setattr(plain.get_settings(), "chroma_server_host", "api.trychroma.com")
    call = Api.call

    async def within_quotas(api, method, **arguments):
        for key, value in (arguments.get("new_metadata") or {}).items():
            assert len(key) <= 36 and len(value) <= 256 and len(arguments["new_metadata"]) <= 32
        assert len(arguments.get("ids") or ()) <= 300
        for record in filter(None, arguments.get("metadatas") or ()):
            assert len(record) <= 32 and all(len(str(v)) <= 4096 for v in record.values())
        assert len(arguments.get("query_embeddings") or ()) <= 20
        assert len((arguments.get("where") or {}).get("~mbt", {}).get("$in", ())) <= 8
        reply = await call(api, method, **arguments)
        assert method != "_get" or len(reply["ids"]) <= 300
        return reply

    monkeypatch.setattr(Api, "call", within_quotas)
    own = {f"key{n}": "value" for n in range(15)}
    wrap(plain).create_collection("docs", metadata=own, space=space).add(names(400), vectors)
    docs = afresh(plain).get_collection("docs")
    assert docs.query(vectors[398:], n_results=1)["ids"] == [["398"], ["399"]]
    assert sum("mean:float16" in key for key in plain.get_collection("docs").metadata) == 16

    first = docs._gateway.state
    other = afresh(plain).get_collection("docs")
    for row in range(10):
        other.upsert([f"new {row}"], -vectors[row])
    reply = run_blocking(first.query(-vectors[:10], 1, [], 0))
    assert reply["ids"] == [[f"new {row}"] for row in range(10)]
    if layout == "centred":
        stream = meanbit.PendingSpace(1536, scores="centred", codec=None, min_rows=50, max_rows=50)
        wrap(plain).create_collection("stream", space=stream).add(names(50), vectors[:50])
        with pytest.raises(InputError, match="Cloud allows 4,096"):
            wide = meanbit.PendingSpace(4096, scores="centred", codec=None)
            wrap(plain).create_collection("wide", space=wide)


def test_the_monitor_sees_writes_and_scores(plain, space, rows, queries):
    seen = []

    class Recording(DriftMonitor):
        def observe_writes(self, space, vectors, source):
            seen.append((source, vectors))
            super().observe_writes(space, vectors, source=source)

        def observe_results(self, space, scores, source):
            seen.append((source, scores))
            super().observe_results(space, scores, source=source)

    docs = wrap(plain, monitor=Recording()).create_collection("docs", space=space)
    docs.add(names(50), rows[:50])
    reply = docs.query(queries[0], n_results=3, include=[])
    assert (reply["distances"], reply["included"]) == (None, [])
    assert [source for source, _ in seen] == ["docs", "docs"]
    np.testing.assert_array_equal(seen[0][1], rows[:50])
    best = np.sort(space.score(queries[0], rows[:50])[0])[::-1][:3]
    np.testing.assert_allclose(seen[1][1], best, atol=1e-5)
