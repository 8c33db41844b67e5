"""Chroma still has what we use of it, and never promised."""

import inspect

import pytest
from chromadb.api import AsyncServerAPI, ServerAPI

from integration.chroma import support
from meanbit.adapters.chroma import _internals
from meanbit.adapters.chroma.api import Write
from meanbit.adapters.chroma.wrapper import gateway


@pytest.mark.parametrize("engine", [ServerAPI, AsyncServerAPI])
def test_the_engines_have_the_methods_that_we_call(engine):
    def parameters(method):
        return set(inspect.signature(getattr(engine, method)).parameters)

    for method in (*gateway.WRITES, "_get", "_query", "_peek", "_count"):
        assert {"collection_id", "tenant", "database"} <= parameters(method)
    for method in Write:
        assert {"ids", "embeddings", "metadatas", "documents", "uris"} <= parameters(method)
    assert {"id", "new_name", "new_metadata", "new_configuration"} <= parameters("_modify")


def test_clients_and_collections_have_the_attributes_that_we_use(connect, tmp_path):
    client = connect()
    docs = client.create_collection("docs", embedding_function=None)
    assert _internals.engine_of_collection(docs) is _internals.engine_of_client(client)
    assert {"_client", "_model", "_embedding_function", "_data_loader"} == vars(docs).keys()
    assert str(support.server_port()) in _internals.server_url(client)
    with support.embedded(tmp_path) as client:
        client.create_collection("docs")
        assert str(tmp_path) in _internals.running_systems()
    changes, collections = _internals.stored_format(tmp_path)
    assert changes > 0 and collections == 1
