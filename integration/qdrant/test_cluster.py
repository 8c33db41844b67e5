"""Three nodes, of which one goes down."""

from qdrant_client import models as m

from integration.qdrant.engines import own_cluster, params
from integration.qdrant.outages import SPREAD, Round
from integration.qdrant.samples import DIM, assert_exact, points
from meanbit.adapters.qdrant import wrap
from meanbit.migrate import cutover, migrate


def test_new_processes_and_migrations_work_with_a_node_down(fit, cone):
    space, vectors = fit("centred"), cone(100, DIM)
    with own_cluster(3) as cluster:
        # Strongly ordered writes would go through the highest peer, dead or alive.
        *_, live, highest = sorted(cluster.nodes, key=lambda n: n.client().cluster_status().peer_id)
        raw = live.client()
        wrap(raw).create_collection("docs", params(DIM), space=space, **SPREAD)
        wrap(raw).upsert("docs", points(vectors[:50]))
        # 0.2.0 made companions that want more replicas than are left.
        wary = m.CollectionParamsDiff(write_consistency_factor=3)
        raw.update_collection("docs.meanbit", collection_params=wary)
        highest.kill()
        hits = wrap(raw).query_points("docs", vectors[0]).points
        assert_exact(hits, space, vectors[0], vectors[:50])
        wrap(raw).upsert("docs", points(vectors[50:], 50))
        migrate(raw, "docs", scores="original", in_place=True)
        assert cutover(raw, "docs").ok
        assert_exact(wrap(raw).query_points("docs", vectors[0]).points, fit(), vectors[0], vectors)


def test_no_write_is_lost_and_no_search_fails_as_nodes_go_down():
    with own_cluster(3) as cluster:
        one = Round(cluster, seed=1)
        tally = one.run()
    assert not one.faults and tally["searches"] and tally["late writes recovered"]
