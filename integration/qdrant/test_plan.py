"""What `plan` measures on Qdrant's engine, and the native setting that it prints."""

import numpy as np
import pytest
from qdrant_client import models

from integration.qdrant.engines import params
from integration.qdrant.samples import our_names, points
from meanbit.adapters.qdrant.migration import costs
from meanbit.adapters.qdrant.stored.schema import code_bits
from meanbit.core.arrays.exact import recall, top_k, unit
from meanbit.migrate import migrate, plan
from meanbit.migrate.study import verdict

DIM = 64
EAGER = models.OptimizersConfigDiff(indexing_threshold=1, default_segment_number=1)


@pytest.fixture
def filled(real_engine, monkeypatch):
    """A collection whose vectors have no mean, so that there is nothing for us to gain."""
    monkeypatch.setattr(costs, "TRIAL_ROWS", 0)
    monkeypatch.setattr(verdict, "WORTHWHILE_BYTES", -np.inf)
    vectors = unit(np.random.default_rng(0).normal(size=(1700, DIM)).astype(np.float32))
    name, graph = real_engine.name(), models.HnswConfigDiff(ef_construct=32, full_scan_threshold=10)
    real_engine.client.create_collection(
        name, params(DIM), optimizers_config=EAGER, hnsw_config=graph
    )
    real_engine.client.upsert(name, points(vectors[:1500]))
    return real_engine.client, name, vectors[:1500], vectors[1500:1600], vectors[1600:]


def test_the_native_setting_that_it_prints_meets_the_target(real_engine, filled):
    client, name, vectors, known, unseen = filled
    report = plan(client, name, queries=known)
    assert not report.should_migrate and report.recommended.startswith("Qdrant's")
    tried = {c.label: c.recall.candidates for c in report.choices if c.milliseconds}
    assert len(tried) == 9
    assert tried["Qdrant's TurboQuant 4-bit"] < tried["Qdrant's TurboQuant 1-bit"] / 3
    setting, searching = next(c.notes for c in report.choices if c.label == report.recommended)
    assert report.steps[0] == setting and report.steps[1].startswith(searching)
    exec(setting, {"client": client, "models": models})
    real_engine.optimise(name)
    given = eval(f"dict({searching.removeprefix('Search with ')})", {"models": models})

    def found(**arguments):
        replies = (client.query_points(name, query, **arguments) for query in unseen)
        return recall(top_k(unseen @ vectors.T, 10), [[h.id for h in r.points] for r in replies])

    # A hundred queries measure a recall of 0.95 only to about 0.02.
    assert found() < 0.8 and found(**given) >= 0.93


@pytest.mark.parametrize("in_place", [False, True])
def test_a_migration_takes_longer_codes(real_engine, filled, in_place):
    client, name, _, known, _ = filled
    to = name if in_place else real_engine.name()
    where = {"in_place": True} if in_place else {"to": to}
    report = migrate(client, name, scores="original", index="turbo4", queries=known, **where)
    ours = client.get_collection(to).config.params.vectors[our_names(client, to)[0]]
    assert code_bits(ours.quantization_config) == 4
    assert report.forecast.candidates < 60
