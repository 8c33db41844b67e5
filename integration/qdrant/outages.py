"""A round of migrate, cut over and roll back on a cluster whose nodes go down meanwhile.

Wrapped readers and writers run throughout, each call through a random node. Each step meets a
kill, except that in every third round one meets a rolling restart.
"""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from unittest import mock

import numpy as np
from qdrant_client import models

import meanbit.migrate as steps
from integration.migration.faults import DIM, Record, mismatches, record
from integration.qdrant.engines import params
from integration.qdrant.servers import wait_for
from meanbit.adapters.qdrant import repair, wrap
from meanbit.adapters.qdrant.migration.store import QdrantStore

ROWS, WRITERS = 400, 2
UNTOUCHED = 100
"""Readers look for these first ids, which nobody writes."""
SPREAD = {"shard_number": 6, "replication_factor": 2}
NAME, SOURCE, TARGET = "docs", "docs-v1", "docs-v2"
_THINKING_SECONDS = 0.05


class Round:
    def __init__(self, cluster, seed):
        self.nodes, self.seed, self.random = cluster.nodes, seed, random.Random(seed)
        self.in_place, self.grpc = seed % 2 == 0, seed // 2 % 2 == 1
        self.scores = "centred" if seed % 5 == 4 else "original"
        self.clients = [node.client(grpc=self.grpc, timeout=20) for node in self.nodes]
        self.versions = dict.fromkeys(range(ROWS), 0)
        """What has been acknowledged. None stands for a delete."""
        self.tally, self.faults, self.history = Counter(), [], []
        self.stepping, self.going_down = False, 0
        """The latter is odd while a node is on its way down."""
        self.writing, self.over = threading.Event(), threading.Event()

    def run(self):
        """Returns what happened, as counts. `faults` then lists what went wrong."""
        self._create()
        try:
            outages = [self._kill, self._kill, self._kill if self.seed % 3 else self._restart_all]
            self.random.shuffle(outages)
            for step, outage in zip(("migrate", "cutover", "rollback"), outages, strict=True):
                self._under_load(step, outage)
                self._check(step)
        finally:
            for each in self.clients[0].get_collections().collections:
                self.clients[0].delete_collection(each.name)
            for client in self.clients:
                client.close()
        return self.tally

    def _create(self):
        client, alias = self.clients[0], models.CreateAlias(collection_name=SOURCE, alias_name=NAME)
        client.create_collection(SOURCE, params(DIM), **SPREAD)
        client.upsert(SOURCE, [_point(number, 0) for number in range(ROWS)])
        client.update_collection_aliases([models.CreateAliasOperation(create_alias=alias)])

    def _under_load(self, step, outage):
        self.stepping = True
        self.over.clear()
        self.writing.set()
        with ThreadPoolExecutor(WRITERS + 2) as pool:
            load = [pool.submit(self._write, lane, self._fork()) for lane in range(WRITERS)]
            load.append(pool.submit(self._read, self._fork()))
            down = pool.submit(outage, self._fork())
            try:
                self._note(step)
                self._step(step)
                self._note("done")
                self.stepping = False
                down.result()
            finally:
                self.over.set()
                self.writing.set()
            for each in load:
                each.result()

    def _note(self, event, number=None):
        self.history.append((time.time(), event, number))

    def _story(self, number):
        began = self.history[0][0]
        told = [(at - began, event) for at, event, of in self.history if of in (None, number)]
        return "; ".join(f"{at:.2f} {event}" for at, event in told)

    def _fork(self):
        return random.Random(self.random.random())

    def _step(self, step):
        """As an operator would: a cut-over that writers outrun is run again while they pause."""
        options = {} if self.in_place else {"to": TARGET}
        if step == "migrate":
            options |= {"scores": self.scores, "in_place": self.in_place}
        elif not self.in_place:
            options["changes"] = "carry"
        with closing(self.random.choice(self.nodes).client(grpc=self.grpc)) as client:
            with self._writing_at_the_switch():
                try:
                    report = getattr(steps, step)(client, NAME, **options)
                except steps.Refused:
                    self.tally["refusals"] += 1
                    self.writing.clear()
                    report = getattr(steps, step)(client, NAME, **options)
            if step == "migrate":
                return
            self.tally["late writes recovered"] += report.recovered.total
            if report.conflicts:
                # The live collection's version is the newer, and the merge has left it alone.
                self.tally["conflicts"] += report.conflicts.count
                self._note("discarding")
                getattr(steps, step)(client, NAME, **options | {"changes": "discard"})

    @contextmanager
    def _writing_at_the_switch(self):
        switch = QdrantStore.switch

        def overtaken(*arguments):
            self.writing.set()
            time.sleep(6 * _THINKING_SECONDS)
            return switch(*arguments)

        with mock.patch.object(QdrantStore, "switch", overtaken):
            yield

    def _write(self, lane, draw):
        apps = [wrap(client) for client in self.clients]
        # A merge cannot see that a point inserted before a switch was deleted just after it.
        deletable = {n for n, version in self.versions.copy().items() if version is not None}
        while self.writing.wait() and not self.over.wait(draw.expovariate(1 / _THINKING_SECONDS)):
            number = draw.randrange(UNTOUCHED + lane, ROWS + 100, WRITERS)
            version = None if number in deletable and draw.random() < 0.2 else draw.getrandbits(30)
            wait_for(partial(self._send, apps, draw, number, version), "a write to be taken")
            self.versions[number] = version
            self.tally["writes"] += 1
            if version is None:
                deletable.remove(number)

    def _send(self, apps, draw, number, version):
        node = draw.randrange(len(apps))
        self._note(f"version {version} to node {node}", number)
        try:
            if version is None:
                apps[node].delete(NAME, [number])
            else:
                apps[node].upsert(NAME, [_point(number, version)])
        except Exception:
            self.tally["writes sent again"] += 1
            return False
        self._note("acknowledged", number)
        return True

    def _read(self, draw):
        """A wrapped search must work if unwrapped ones work just before and just after it."""
        apps = [wrap(client) for client in self.clients]
        while not self.over.wait(_THINKING_SECONDS):
            app, number, began = draw.choice(apps), draw.randrange(UNTOUCHED), self.going_down
            raw = app.unwrapped
            if _search_fault(raw, number):
                continue
            fault = _search_fault(wrap(raw) if draw.random() < 0.2 else app, number)
            self.tally["searches"] += 1
            steady = fault and not _search_fault(raw, number) and self.going_down == began
            if steady and began % 2 == 0:
                self._note("the search", number)
                self.faults.append(f"a wrapped search failed: {fault}: {self._story(number)}")

    def _kill(self, draw):
        time.sleep(draw.uniform(0, 1) ** 2)
        self.tally["kills before the step ended"] += self.stepping
        node = draw.choice(self.nodes)
        self._cycle(node, node.kill, draw.uniform(0, 2))
        self.tally["kills"] += 1

    def _restart_all(self, draw):
        for node in draw.sample(self.nodes, len(self.nodes)):
            self._cycle(node, node.stop, 0)
        self.tally["rolling restarts"] += 1

    def _cycle(self, node, end, seconds):
        self.going_down += 1
        self._note(f"node {self.nodes.index(node)} goes down")
        end()
        self.going_down += 1
        time.sleep(seconds)
        self._note("it starts")
        node.start()
        self._note("it is ready")
        wait_for(self._is_whole, "every replica to be active", 90)

    def _is_whole(self):
        try:
            layouts = [
                client.collection_cluster_info(each.name)
                for client in self.clients
                for each in client.get_collections().collections
            ]
        except Exception:
            return False
        shards = [shard for each in layouts for shard in each.local_shards + each.remote_shards]
        moving = any(each.shard_transfers for each in layouts)
        return not moving and all(shard.state == "Active" for shard in shards)

    def _check(self, step):
        wait_for(self._is_whole, "every replica to be active", 90)
        expected = {n: record(n, v) for n, v in self.versions.items() if v is not None}
        # A node prefers its own replica, so between them the three read every one.
        for client in self.clients:
            found, _ = wrap(client).scroll(NAME, limit=2 * ROWS, with_vectors=True)
            held = {point.id: Record(np.array(point.vector), point.payload) for point in found}
            for number in mismatches(held, expected):
                kept = number in held and held[number].payload
                self.faults.append(f"after {step}, {number} is {kept}: {self._story(number)}")
        if step != "migrate":
            client = self.clients[0]
            if (wrap(client).space(NAME) is None) != (step == "rollback"):
                self.faults.append(f"{step} did not switch")
            self.tally["points without our vector"] += repair(client, NAME)
            if stale := repair(client, NAME, everything=True):
                self.faults.append(f"after {step}, our vector is stale in {stale} points")


def _point(number, version):
    vector, payload = record(number, version)
    return models.PointStruct(id=number, vector=vector.tolist(), payload=payload)


def _search_fault(client, number):
    try:
        hits = client.query_points(NAME, record(number, 0).vector, limit=1).points
    except Exception as error:
        return repr(error)[:400]
    return None if [hit.id for hit in hits] == [number] else f"it missed the point {number}"
