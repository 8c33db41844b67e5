"""A store makes a target from a description that no collection of its own gave."""

import numpy as np
import pytest

import meanbit
from integration.migration.faults import DIM, record
from meanbit.adapters.contract import Batch, Description, Layout
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.exact import recall, top_k


@pytest.mark.parametrize("metric", ["cosine", "euclid"])
def test_a_target_from_a_neutral_description(harness, metric):
    rows = np.array([record(number, 0).vector for number in range(80)])
    ids = [harness.make_id(number) for number in range(80)]
    source = Description("foreign", DIM, metric, len(rows))
    with open_store(harness.store, write=True) as store:
        layout = store.offer(source, Layout(harness.scores), in_place=False).layout
        codec = None if layout.codec == "none" else layout.codec
        space = meanbit.fit(rows, scores=layout.scores, metric=metric, codec=codec)
        name = "made" if store.names_collections else str(harness.folder / "made")
        target = store.create(name, source, layout, space)
        target.write(target.encode(Batch(ids, rows)))
        target.flush(index=True)
        opened = store.open(target.identity)
        found = opened.describe()
        assert (found.dim, found.metric, found.rows, opened.space) == (DIM, metric, 80, space)
        truth = [[ids[row] for row in best] for best in top_k(space.score(rows[:9], rows), 5)]
        assert recall(truth, opened.search(rows[:9], 5)) == 1
