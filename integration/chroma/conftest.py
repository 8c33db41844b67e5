import secrets
import shutil

import chromadb
import pytest

import meanbit
from integration.chroma import support

DIM = 32
LAYOUTS = {
    "centred": {"scores": "centred", "codec": None},
    "compact": {"scores": "original", "codec": "allocated", "code_bytes": 32},
}


@pytest.fixture(scope="session")
def rows(cone):
    """Vectors of many lengths."""
    return cone(600, DIM) * (1 + cone(600, 2, seed=5)[:, :1] ** 2 * 3)


@pytest.fixture(scope="session")
def queries(cone):
    return cone(6, DIM, seed=1)


@pytest.fixture(scope="session")
def spaces(rows):
    return {name: meanbit.fit(rows, **settings) for name, settings in LAYOUTS.items()}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def space(layout, spaces):
    return spaces["compact" if layout == "servable" else layout]


@pytest.fixture(scope="session")
def _engine(tmp_path_factory):
    with support.embedded(tmp_path_factory.mktemp("engine")) as client:
        yield client


@pytest.fixture
def plain(_engine):
    """An embedded client on an empty database."""
    database = f"test-{secrets.token_hex(6)}"
    _engine._admin_client.create_database(database)
    with chromadb.Client(_engine.get_settings(), database=database) as client:
        yield client


@pytest.fixture
def connect():
    """connect(): another HTTP client of one empty database."""
    database, clients = support.new_database(), []

    def another():
        clients.append(support.over_http(database))
        return clients[-1]

    yield another
    for client in clients:
        client.close()


@pytest.fixture(params=["0.4.24", "0.5.23", "1.0.0"])
def old_store(request, tmp_path):
    """A folder that this version of Chroma wrote."""
    shutil.unpack_archive(support.STORES / f"chroma-{request.param}.tar.xz", tmp_path / "old")
    return tmp_path / "old"
