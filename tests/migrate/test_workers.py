"""Several workers, on a store that says that it takes them."""

import threading

import pytest

from meanbit.adapters import registry
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, verify
from meanbit.migrate.reports import Changes
from tests.migrate.shelf import SHELVES, Box, Shelf

DOCS = ("shelf:a", "docs")


@pytest.fixture
def shelf(cone, monkeypatch):
    line = registry.Backend("tests.migrate.shelf", ("shelf",), ())
    monkeypatch.setattr(registry, "BACKENDS", (line, *registry.BACKENDS))
    monkeypatch.setattr(Box, "max_batch", 20)
    monkeypatch.setitem(SHELVES, "shelf:a", made := Shelf("shelf:a"))
    made.takes_workers = True
    made.boxes["docs"] = Box("docs", 16)
    made.boxes["docs"].rows = dict(enumerate(cone(300, 16)))
    return made


def test_workers_write_at_once_and_a_stopped_run_resumes(shelf, monkeypatch):
    write, together = Box.write, threading.Barrier(3, timeout=30)

    def faulty(box, batch):
        if batch.ids[0] < 60:
            together.wait()
        if 140 in batch.ids:
            raise ZeroDivisionError
        write(box, batch)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Box, "write", faulty)
        migrate(*DOCS, scores="centred", to="new", workers=3)
    source, target = shelf.boxes["docs"].rows, shelf.boxes["new"].rows
    lacking = 300 - len(target)
    assert 20 <= lacking <= 160
    source[1] = source.pop(0)
    assert migrate(*DOCS, scores="centred", to="new", workers=3).changes == Changes(lacking, 1, 1)
    assert target.keys() == source.keys() and all((target[n] == source[n]).all() for n in source)
    assert cutover(*DOCS, workers=3).ok and verify(*DOCS, workers=3).rows == 299


def test_no_workers_is_refused(shelf):
    with pytest.raises(InputError, match="workers"):
        migrate(*DOCS, scores="centred", to="new", workers=0)
