"""Three Qdrant nodes on this machine, with six shards and two replicas. Needs QDRANT_BIN.

python -m benchmarks.qdrant_cluster outages [--rounds 20] [--first 0]
python -m benchmarks.qdrant_cluster copy FILE.npz [--rows 20000] [--workers 1 2 4]
"""

import argparse
import sys
import time
from collections import Counter
from contextlib import closing

import psutil
from qdrant_client import models

import meanbit
from benchmarks.common import load, synthetic, table
from integration.qdrant import outages
from integration.qdrant.engines import params
from integration.qdrant.servers import Cluster
from meanbit.migrate import migrate

LARGE = 50_000_000


def run_outages(given):
    total = Counter(rounds=given.rounds, faults=0)
    with Cluster(3) as cluster:
        for seed in range(given.first, given.first + given.rounds):
            one = outages.Round(cluster, seed)
            total.update(one.run(), faults=len(one.faults))
            print(f"seed {seed}: {dict(one.tally)}", *one.faults, file=sys.stderr, flush=True)
    table(("", "count"), total.items())
    sys.exit(total["faults"] > 0)


class Copied(Exception):
    """Ends a migration at the stage after its copy."""


def timed_copy(cluster, client, space, workers):
    """The seconds that the copy took, and the CPU seconds of this process and of the nodes."""
    processes = [psutil.Process(), *(psutil.Process(n.process.pid) for n in cluster.nodes)]
    began = []

    def clocks():
        ours, *nodes = (sum(each.cpu_times()[:2]) for each in processes)
        return time.perf_counter(), ours, sum(nodes)

    def watch(progress):
        if progress.stage == "copying" and not began:
            began.extend(clocks())
        elif progress.stage != "copying" and began:
            raise Copied([now - then for now, then in zip(clocks(), began, strict=True)])

    try:
        options = {"space": space, "workers": workers, "progress": watch}
        migrate(client, "docs", scores="original", to="new", **options)
    except Copied as ended:
        assert client.count("new").count == client.count("docs").count
        return ended.args[0]
    finally:
        for name in "new", "new.meanbit":
            client.delete_collection(name)


def run_copy(given):
    dataset = synthetic(load(given.file), given.rows)
    space = meanbit.fit(dataset.sample, scores="original", codec="rotated")
    payloads = [{"title": f"document {row}", "group": row % 100} for row in range(given.rows)]
    # Building graphs would take the cores that the copy needs, as it would not on real nodes.
    settings = {"optimizers_config": models.OptimizersConfigDiff(indexing_threshold=0)}
    rows = []
    with Cluster(3, settings={}) as cluster:
        node, ids = cluster.nodes[0], range(given.rows)
        with closing(node.client(grpc=True)) as client:
            client.create_collection("docs", params(space.dim), **outages.SPREAD, **settings)
            client.upload_collection("docs", dataset.corpus, payloads, ids, 500, wait=True)
        for transport in "REST", "gRPC":
            for workers in given.workers:
                with closing(node.client(grpc=transport == "gRPC")) as client:
                    seconds, *cpu = timed_copy(cluster, client, space, workers)
                rate, hours = given.rows / seconds, LARGE / given.rows * seconds / 3600
                each = (f"{1e6 * spent / given.rows:.0f}" for spent in cpu)
                rows.append((transport, workers, f"{rate:,.0f}", *each, f"{hours:.1f}"))
    costs = "Our CPU for a row, µs", "The nodes', µs"
    table(("Transport", "Workers", "Rows a second", *costs, "Hours for 50 million"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("outages")
    command.add_argument("--rounds", type=int, default=20)
    command.add_argument("--first", type=int, default=0, help="the first seed")
    command.set_defaults(run=run_outages)
    command = commands.add_parser("copy")
    command.add_argument("file")
    command.add_argument("--rows", type=int, default=20_000)
    command.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    command.set_defaults(run=run_copy)
    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
