"""Each call through a wrapped QdrantClient on the edge engine, beside the unwrapped client.

python -m benchmarks.qdrant_calls FILE.npz --rows 1000 100000 [--keep FOLDER]

The unwrapped client searches the original vector by its own graph, with Qdrant's defaults.
"""

import argparse
import itertools
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from qdrant_client import models

import meanbit
from benchmarks.common import load, synthetic, table
from integration.qdrant.bridge import bridged
from integration.qdrant.engines import equals
from meanbit.adapters.qdrant import wrap
from meanbit.core.arrays.exact import recall
from meanbit.migrate import tune

SCORES = ("original", "centred")
REPEATS = 60


def build(raw, data, scores):
    client, rows = wrap(raw), range(len(data.corpus))
    space = meanbit.fit(data.sample, scores=scores, codec="rotated", queries=data.known)
    params = models.VectorParams(size=space.dim, distance="Cosine")
    client.create_collection(scores, params, space=space)
    for field in ("half", "thousandth"):
        client.create_payload_index(scores, field, "keyword")
    payloads = ({"half": str(row % 2), "thousandth": str(row % 1000)} for row in rows)
    client.upload_collection(scores, data.corpus, payloads, rows)
    raw._client.on_shard(scores, "optimize")
    tune(client, scores, queries=data.known)


def milliseconds(call, inputs):
    times = []
    for each in inputs:
        start = time.perf_counter()
        call(each)
        times.append(time.perf_counter() - start)
    return f"{1000 * np.median(times):.2f}"


def column(connect, name, data):
    client, queries = connect(), data.queries[:REPEATS].tolist()
    new_ids = range(len(data.corpus), len(data.corpus) + REPEATS)
    vectors = itertools.cycle(queries)
    batch = [models.QueryRequest(query=models.NearestQuery(nearest=each)) for each in queries]

    def searches(**request):
        return milliseconds(lambda query: client.query_points(name, query, **request), queries)

    found = [[hit.id for hit in client.query_points(name, q).points] for q in data.queries[:300]]
    return {
        "recall@10": ""
        if name == "centred"
        else f"{recall(data.truth[:300], np.array(found)):.3f}",
        "search": searches(),
        "search, 50% filter": searches(query_filter=equals("half", "1")),
        "search, 0.1% filter": searches(query_filter=equals("thousandth", "1")),
        "search, 30 at once": milliseconds(
            lambda part: client.query_batch_points(name, part), [batch[:30], batch[30:]] * 3
        ),
        "search by id": milliseconds(lambda row: client.query_points(name, row), range(REPEATS)),
        "retrieve one": milliseconds(
            lambda row: client.retrieve(name, [row], True, True), range(REPEATS)
        ),
        "upsert one": milliseconds(
            lambda row: client.upsert(name, [models.PointStruct(id=row, vector=next(vectors))]),
            new_ids,
        ),
        "delete one": milliseconds(lambda row: client.delete(name, [row]), new_ids),
        "wrap and first search": milliseconds(
            lambda query: connect().query_points(name, query), queries[:5]
        ),
    }


def measure(folder, data):
    with closing(bridged(folder, wire=False)) as raw:
        for scores in SCORES:
            if not raw.collection_exists(scores):
                build(raw, data, scores)
        columns = {
            "Unwrapped": column(lambda: raw, "original", data),
            "Original": column(lambda: wrap(raw), "original", data),
            "Original, no unwrapped writers": column(
                lambda: wrap(raw, unwrapped_writers=False), "original", data
            ),
            "Centred": column(lambda: wrap(raw), "centred", data),
        }
    rows = [[call, *(each[call] for each in columns.values())] for call in columns["Unwrapped"]]
    table([f"{len(data.corpus):,} rows, ms", *columns], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--keep", help="a folder in which the collections stay for the next run")
    given = parser.parse_args()
    real = load(given.file)
    with tempfile.TemporaryDirectory() as scratch:
        for count in given.rows:
            data = real.first(count) if count <= len(real.corpus) else synthetic(real, count)
            measure(Path(given.keep or scratch) / str(count), data)
