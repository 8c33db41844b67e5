"""A tuned recall holds for points unlike those tuned on, whichever way they arrive."""

import numpy as np
import pytest
from qdrant_client import models

import meanbit
from integration.qdrant.bridge import bridged
from integration.qdrant.engines import params
from integration.topics import DIM, topic
from meanbit import migrate
from meanbit.adapters.qdrant import wrap
from meanbit.adapters.qdrant.migration.store import store_of
from meanbit.adapters.qdrant.stored.record import MAX_CANDIDATES
from meanbit.core.arrays.exact import recall, top_k

OLD, NEW = topic(0, 800), topic(1, 500)


def put(client, rows, first, name="docs"):
    points = [models.PointStruct(id=n, vector=row) for n, row in enumerate(rows.tolist(), first)]
    client.upsert(name, points)


def entry(plain, name="docs"):
    return wrap(plain).setup(name).active.entry


def new_topics_recall(plain, rows, name="docs"):
    client, asked = wrap(plain), topic(1, 40, seed=1)
    found = [[hit.id for hit in client.query_points(name, each).points] for each in asked]
    return recall(top_k(asked @ rows.T, 10), np.array(found))


@pytest.fixture
def plain(tmp_path):
    client = bridged(tmp_path)
    yield client
    client.close()


@pytest.fixture
def tuned(plain):
    client, space = wrap(plain), meanbit.fit(OLD, scores="original", codec="rotated")
    client.create_collection("docs", params(DIM), space=space)
    put(client, OLD, 0)
    store_of(plain).open("docs").tuning.set_candidates(40, 10)
    return plain


def test_writers_that_each_replace_one_point_raise_the_effort(tuned):
    client = wrap(tuned)
    for number in range(len(NEW)):
        client._context.watches.clear()  # All that a process remembers of its earlier writes.
        put(client, NEW[number : number + 1], number)
    assert new_topics_recall(tuned, np.vstack([NEW, OLD[len(NEW) :]])) >= 0.95


def test_growth_alone_raises_the_effort_a_little(tuned):
    put(wrap(tuned), topic(0, 1600, seed=2), len(OLD))
    assert 40 < entry(tuned).candidates <= 100


def test_a_writer_that_may_not_change_the_metadata_still_writes(tuned, monkeypatch, caplog):
    def forbidden(*_, **__):
        raise PermissionError("manage access is required")

    monkeypatch.setattr(tuned, "update_collection", forbidden)
    put(wrap(tuned), NEW, len(OLD))
    assert tuned.count("docs").count == len(OLD) + len(NEW)
    assert "meanbit tune" in caplog.text
    assert entry(tuned).candidates == 40


def test_searches_go_by_floats_once_no_effort_helps(tuned, monkeypatch):
    monkeypatch.setattr("meanbit.adapters.qdrant.wrapper.guard._MOST_CANDIDATES", 50)
    put(wrap(tuned), NEW, len(OLD))
    assert entry(tuned).candidates == MAX_CANDIDATES
    assert new_topics_recall(tuned, np.vstack([OLD, NEW])) >= 0.95


def test_a_catch_up_that_brings_a_new_topic_raises_the_effort(plain):
    plain.create_collection("source", params(DIM))
    put(plain, OLD, 0, "source")
    migrate.migrate(plain, "source", scores="original", to="docs")
    migrate.tune(plain, "source", queries=topic(0, 150, seed=1))
    put(plain, NEW, len(OLD), "source")
    migrate.migrate(plain, "source", scores="original", to="docs")
    assert entry(plain).raised
    assert new_topics_recall(plain, np.vstack([OLD, NEW])) >= 0.95
