"""Every command against a server, with a secret that must reach neither output nor any file."""

import base64
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import chromadb
import pytest
from qdrant_client import models

from integration.chroma import support
from integration.qdrant import servers

# Too short for the last guard on output, which blanks the values of secret variables.
SECRET = "hunt3r2"


@pytest.fixture
def chroma_server(vectors, tmp_path):
    with support.serving(tmp_path / "server") as port:
        with chromadb.HttpClient(support.HOST, port, settings=support.settings()) as client:
            docs = client.create_collection("docs", embedding_function=None)
            docs.add([str(row) for row in range(100)], vectors[:100])
        yield f"chroma:http://me:{SECRET}@{support.HOST}:{port}"


@pytest.fixture
def qdrant_server(vectors, tmp_path, monkeypatch):
    if servers.PROGRAM is None:
        pytest.skip(servers.MISSING)
    with closing(servers.Node(tmp_path / "server", key=SECRET)) as node:
        node.start()
        with closing(node.client()) as client:
            client.create_collection("docs", models.VectorParams(size=64, distance="Cosine"))
            points = models.Batch(ids=list(range(100)), vectors=vectors[:100].tolist())
            client.upsert("docs", points)
        monkeypatch.setenv("QDRANT_API_KEY", SECRET)
        yield f"qdrant:{node.url}"


@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
@pytest.mark.parametrize("server", ["chroma_server", "qdrant_server"])
def test_no_step_shows_or_saves_the_secret(cli, request, tmp_path, server):
    store, shown = [request.getfixturevalue(server), "-c", "docs"], []
    for status, command, *flags in (
        (0, "plan", "--report", "plan.html"),
        (0, "plan", "--json"),
        (2, "verify"),
        (0, "migrate", "--scores", "original", "--to", "docs-v2", "--json"),
        (2, "migrate", "--scores", "centred", "--to", "docs-v2"),
        (0, "verify"),
        (0, "cutover", "--json"),
        (2, "migrate", "--scores", "original", "--to", "docs-v2"),
        (0, "status"),
        (0, "drift", "--json"),
        (0, "rollback"),
    ):
        outcome = cli(command, *store, *flags, status=status)
        shown.append(outcome.out + outcome.err)
    # Three stars would mean that a secret got as far as the last guard.
    assert "127.0.0.1" in shown[-1] and not [each for each in shown if "***" in each]
    saved = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size < 1e7]
    # Chroma's server saves unused memory in this file, which can hold any client's headers.
    saved = [path for path in saved if path.name != "data_level0.bin"]
    assert any(b"docs-v2" in path.read_bytes() for path in saved if "server" in path.parts)
    for secret in SECRET.encode(), base64.b64encode(f"me:{SECRET}".encode()):
        assert secret.decode() not in "".join(shown)
        assert not [path for path in saved if secret in path.read_bytes()]


WATCHED = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        print("NETWORK", event, file=sys.__stdout__)
        raise PermissionError(event)
sys.addaudithook(watch)
from meanbit.migrate import cutover, migrate, plan
for store, to in ("docs.npy", "upgraded"), ("chroma:chroma", "docs-v2"):
    plan(store)
    migrate(store, scores="original", to=to)
    print(cutover(store, to=to).phase)
"""


def test_a_local_migration_opens_no_connection(vectors, tmp_path):
    with support.embedded(Path(tmp_path, "chroma")) as client:
        docs = client.create_collection("docs", embedding_function=None)
        docs.add([str(row) for row in range(100)], vectors[:100])
    output = subprocess.check_output([sys.executable, "-c", WATCHED], cwd=tmp_path, text=True)
    assert output == "cut over\n" * 2
