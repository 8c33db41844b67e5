"""Recall and the wrapper's cost on Qdrant's own engine, qdrant-edge.

python -m benchmarks.qdrant recall FILE.npz ...
python -m benchmarks.qdrant overhead FILE.npz
"""

import argparse
import gc
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import qdrant_edge as qe
from qdrant_client import QdrantClient, models

import meanbit
from benchmarks.common import load, table
from integration.qdrant.bridge import bridged
from integration.qdrant.front import Front
from meanbit.adapters.qdrant import UpdateOperation, best_quantization, create_shard, wrap
from meanbit.adapters.qdrant.edge.as_edge import request_to_edge, to_edge
from meanbit.adapters.qdrant.stored.schema import quantization_config
from meanbit.core.arrays.exact import ExactSearch, recall
from meanbit.migrate import tune

ROWS = 20_000
OPTIMIZERS = qe.EdgeOptimizersConfig(indexing_threshold=1, default_segment_number=1)
CODES_ALONE = qe.SearchParams(
    hnsw_ef=256, quantization=qe.QuantizationSearchParams(rescore=False, oversampling=1.0)
)


def as_points(vectors):
    return [qe.Point(row, vector) for row, vector in enumerate(vectors.tolist())]


def search(shard, queries, k=10, params=None):
    return [
        shard.query(qe.QueryRequest(k, query=qe.Query.Nearest(query), params=params))
        for query in queries.tolist()
    ]


def recall_of(truth, replies):
    return recall(truth, np.array([[hit.id for hit in hits] for hits in replies]))


@contextmanager
def built(vectors, space=None, quantization="binary"):
    """An indexed shard: upgraded if there is a Space, else with native quantization alone."""
    native = None if space else to_edge(quantization_config(quantization))
    params = qe.EdgeVectorParams(vectors.shape[1], qe.Distance.Cosine, quantization_config=native)
    config = qe.EdgeConfig(params, optimizers=OPTIMIZERS)
    with tempfile.TemporaryDirectory() as folder:
        if space:
            shard = create_shard(folder, config, space=space, quantization=quantization)
        else:
            shard = qe.EdgeShard.create(folder, config)
        with closing(shard):
            build = UpdateOperation if space else qe.UpdateOperation
            shard.update(build.upsert_points(as_points(vectors)))
            shard.optimize()
            yield shard


def native_recall(dataset, quantization):
    """From codes alone on the raw vectors: "binary", with an 8-bit query, or "turboquant"."""
    with built(dataset.corpus, None, quantization.removesuffix("quant")) as shard:
        return recall_of(dataset.truth, search(shard, dataset.queries, params=CODES_ALONE))


def measure_recall(data):
    rows = {
        f"raw, {kind}: codes alone": native_recall(data, kind) for kind in ("binary", "turboquant")
    }
    for known, label in (None, "no sample queries"), (data.known, "sample queries"):
        space = meanbit.fit(data.sample, scores="original", codec="rotated", queries=known)
        chosen = best_quantization(space, data.corpus)
        other = "binary" if chosen == "turbo" else "turbo"
        with built(data.corpus, space, other) as shard:
            passed_over = recall_of(data.truth, search(shard, data.queries, params=CODES_ALONE))
        with built(data.corpus, space, chosen) as shard:
            rows[f"{label}: quantization chosen"] = chosen
            by_codes = search(shard, data.queries, params=CODES_ALONE)
            rows[f"{label}: codes alone"] = recall_of(data.truth, by_codes)
            rows[f"{label}: codes alone, the other quantization"] = passed_over
            rows[f"{label}: untuned"] = recall_of(data.truth, search(shard, data.queries))
            rows[f"{label}: candidates after tune"] = tune(shard, queries=known).after.candidates
            replies = search(shard, data.queries)
            rows[f"{label}: tuned"] = recall_of(data.truth, replies)
            if known is not None:
                truth = ExactSearch(data.queries, 100, space.score).add(data.corpus).rows
                rows[f"{label}: tuned, recall@100"] = recall_of(
                    truth, search(shard, data.queries, 100)
                )
                rows["largest score error, original"] = score_error(space, data, replies)
    space = meanbit.fit(data.sample, scores="centred", codec="rotated", queries=data.known)
    with built(data.corpus, space) as shard:
        replies = search(shard, data.queries)
        truth = ExactSearch(data.queries, 10, space.score).add(data.corpus).rows
        rows["centred scores: untuned"] = recall_of(truth, replies)
        rows["largest score error, centred"] = score_error(space, data, replies)
    return rows


def score_error(space, data, replies):
    errors = [
        space.score(query, data.corpus[[hit.id for hit in hits]])[0] - [hit.score for hit in hits]
        for query, hits in zip(data.queries, replies, strict=True)
    ]
    return f"{np.abs(errors).max():.1e}"


def report_recall(files):
    sets = [load(file).first(ROWS) for file in files]
    columns = [measure_recall(data) for data in sets]
    cells = [[label, *(column[label] for column in columns)] for label in columns[0]]
    shown = [[f"{c:.3f}" if isinstance(c, float) else c for c in row] for row in cells]
    table(["Recall@10", *(data.name for data in sets)], shown)


def medians(first, second, inputs):
    """Seconds for each of two calls, taken in turns."""
    times = []
    for number, each in enumerate(inputs):
        row = {}
        for call in (first, second)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            call(each)
            row[call] = time.perf_counter() - start
        times.append((row[first], row[second]))
    return np.median(times, axis=0)


def query_times(data, space):
    """The same request, rewritten beforehand and sent bare, beside the wrapped call."""
    queries = data.queries[:300].tolist()
    with tempfile.TemporaryDirectory() as folder:
        with closing(bridged(Path(folder), wire=False)) as raw:
            client = wrap(raw)
            params = models.VectorParams(size=space.dim, distance="Cosine")
            eager = models.OptimizersConfigDiff(indexing_threshold=1, default_segment_number=1)
            client.create_collection("docs", params, optimizers_config=eager, space=space)
            client.upload_collection("docs", data.corpus, ids=range(len(data.corpus)))
            raw._client.on_shard("docs", "optimize")
            sent, send = [], raw.query_points
            raw.query_points = lambda **arguments: sent.append(arguments) or send(**arguments)
            for query in queries:
                client.query_points("docs", query, with_payload=False)
            del raw.query_points
            yield (
                "query, QdrantClient",
                medians(
                    lambda row: raw.query_points(**sent[row]),
                    lambda row: client.query_points("docs", queries[row], with_payload=False),
                    list(range(len(queries))) * 3,
                ),
            )
        bare = qe.EdgeShard.load(f"{folder}/docs")
        with closing(wrap(bare, f"{folder}/docs")) as shard:
            ready = [request_to_edge({**each, "params": each["search_params"]}) for each in sent]
            asked = [qe.QueryRequest(10, query=qe.Query.Nearest(query)) for query in queries]
            yield (
                "query, edge shard",
                medians(
                    lambda row: bare.query(ready[row]),
                    lambda row: shard.query(asked[row]),
                    list(range(len(queries))) * 3,
                ),
            )


def upload_times(data, space):
    """Batches of 1,000 from arrays. The bare side is handed our vector ready-made."""
    name, size = f"meanbit-{space.fingerprint}", 1000
    theirs, ours = data.corpus, space.documents(data.corpus)
    starts = range(0, len(theirs) - size + 1, size)
    config = qe.EdgeConfig(qe.EdgeVectorParams(space.dim, qe.Distance.Cosine))
    with tempfile.TemporaryDirectory() as folder:
        shards = [create_shard(f"{folder}/{each}", config, space=space) for each in "ab"]

        def bare(at):
            pairs = zip(theirs[at : at + size].tolist(), ours[at : at + size].tolist(), strict=True)
            points = [qe.Point(row, {"": x, name: y}) for row, (x, y) in enumerate(pairs, at)]
            shards[0].unwrapped.update(qe.UpdateOperation.upsert_points(points))

        def wrapped(at):
            points = [qe.Point(row, x) for row, x in enumerate(theirs[at : at + size].tolist(), at)]
            shards[1].update(UpdateOperation.upsert_points(points))

        yield "upload of 1,000, edge shard", medians(bare, wrapped, starts)
        for shard in shards:
            shard.close()
        with (
            closing(Front(Path(folder) / "front")) as front,
            closing(QdrantClient(url=front.url, check_compatibility=False)) as remote,
            closing(bridged(Path(folder) / "bridge", wire=False)) as direct,
        ):
            for label, raw, count in (
                ("QdrantClient", direct, None),
                ("QdrantClient, HTTP", remote, 6),
            ):
                yield (
                    f"upload of 1,000, {label}",
                    client_uploads(raw, space, theirs, ours, starts[:count]),
                )


def client_uploads(raw, space, theirs, ours, starts):
    client, size = wrap(raw), starts.step
    for each in "ab":
        params = models.VectorParams(size=space.dim, distance="Cosine")
        client.create_collection(each, params, space=space)

    def bare(at):
        named = {"": theirs[at : at + size], f"meanbit-{space.fingerprint}": ours[at : at + size]}
        raw.upload_collection("a", named, ids=range(at, at + size), wait=True)

    def wrapped(at):
        client.upload_collection("b", theirs[at : at + size], ids=range(at, at + size), wait=True)

    return medians(bare, wrapped, starts)


def report_overhead(files):
    data = load(files[0]).first(ROWS)
    space = meanbit.fit(data.sample, scores="original", codec="rotated", queries=data.known)
    gc.freeze()
    rows = [
        [
            label,
            *(f"{1000 * t:.3f}" for t in (bare, wrapped, wrapped - bare)),
            f"{wrapped / bare - 1:.0%}",
        ]
        for label, (bare, wrapped) in (
            *query_times(data.first(5000), space),
            *upload_times(data, space),
        )
    ]
    table([data.name, "Bare, ms", "Wrapped, ms", "Added, ms", "Added"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recall", "overhead"])
    parser.add_argument("files", nargs="+")
    given = parser.parse_args()
    {"recall": report_recall, "overhead": report_overhead}[given.what](given.files)
