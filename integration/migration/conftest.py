from contextlib import closing

import pytest

from integration.migration.faults import ROWS, record
from integration.migration.harness import labels, open_harness
from meanbit.migrate.runtime import pace
from meanbit.migrate.study import recall

MODULES = labels()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(recall, "STAND_INS", 24)
    monkeypatch.setattr(pace, "FIRST_WAIT", 0.0)


@pytest.fixture(params=list(MODULES))
def label(request):
    return request.param


@pytest.fixture
def harness(label, tmp_path):
    """A backend with a plain source of `ROWS` records."""
    with closing(open_harness(MODULES[label], label, tmp_path)) as made:
        made.fill({made.make_id(n): record(n, 0, made.payloads) for n in range(ROWS)})
        yield made
