"""Points that an unwrapped client wrote."""

import numpy as np
import pytest
from qdrant_client import models as m

from integration.qdrant.engines import params
from integration.qdrant.samples import DIM, points, upgraded
from meanbit.adapters.qdrant import repair, wrap

EAGER = m.OptimizersConfigDiff(indexing_threshold=1, vacuum_min_vector_number=100)


@pytest.mark.parametrize("scores", ["original", "centred"])
@pytest.mark.parametrize("seed", range(2))
def test_an_unwrapped_write_is_found_at_once_after_any_history(
    real_engine, cone, fit, scores, seed
):
    random, raw = np.random.default_rng(seed), real_engine.client
    fresh = iter(cone(2000, DIM, seed + 1))
    held = {row: next(fresh) for row in range(300)}
    client, name = wrap(raw), real_engine.name()
    client.create_collection(name, params(DIM), optimizers_config=EAGER, space=fit(scores))
    client.upsert(name, points(list(held.values())))
    strays = set()
    for _ in range(25):
        for action in random.choice(["stray", "wrapped", "delete", "repair", "optimise"], 2):
            key = int(random.choice([*strays, *random.integers(400, size=2)]))
            if action in ("stray", "wrapped"):
                held[key] = next(fresh)
                (raw if action == "stray" else client).upsert(name, points([held[key]], key, ""))
                (strays.add if action == "stray" else strays.discard)(key)
            elif action == "delete":
                raw.delete(name, [key, *random.integers(400, size=5).tolist()])
                held = {point.id: held[point.id] for point in raw.scroll(name, limit=400)[0]}
                strays &= held.keys()
            elif action == "repair":
                repair(raw, name)
                strays = set()
            else:
                real_engine.optimise(name)
        keys = [*strays, *list(held)[:2]]
        assert [client.query_points(name, held[key]).points[0].id for key in keys] == keys
        batch = [m.QueryRequest(query=held[key].tolist()) for key in keys]
        assert [reply.points[0].id for reply in client.query_batch_points(name, batch)] == keys


def test_a_batch_looks_for_them_once(bridge, cone, fit):
    vectors = cone(300, DIM)
    client, name = upgraded(bridge, fit(), vectors)
    client.query_batch_points(name, [m.QueryRequest(query=each) for each in vectors[:5].tolist()])
    assert [len(request.prefetch) for request in bridge.client._client.sent] == [1] * 5
