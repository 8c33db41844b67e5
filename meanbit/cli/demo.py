"""The main job from end to end, on real embeddings."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.filesize import decimal

from meanbit.adapters.contract.layout import FIXED_PARTS, RUNTIME
from meanbit.cli.demo_texts import MODEL, Encoder, docstrings
from meanbit.cli.parts import Part, Table, Text
from meanbit.cli.views import diagnosis_parts, view
from meanbit.core.analysis.diagnosis import Diagnosis, diagnose
from meanbit.core.arrays.exact import recall
from meanbit.core.checks import Floats, check_count
from meanbit.core.errors import InputError
from meanbit.migrate.reports import OnProgress
from meanbit.migrate.runtime.progress import Meter

_QUERIES = 600
_K = 10


@dataclass(frozen=True)
class Side:
    ram_bytes: int
    recall: float
    single_queries_per_second: float
    batch_queries_per_second: float
    best_hit: str
    best_score: float


@dataclass(frozen=True)
class Demo:
    model: str
    texts: int
    queries: int
    query: str
    diagnosis: Diagnosis
    before: Side
    after: Side
    shared_bytes: int
    folder: Path | None


def demo(
    *,
    texts: int = 5000,
    model: Path | None = None,
    keep: Path | None = None,
    progress: OnProgress = None,
) -> Demo:
    """Embed docstrings, build a flat FAISS index of them, upgrade it, and measure both."""
    import faiss

    from meanbit.adapters.faiss import read_index
    from meanbit.migrate import migrate, tune

    check_count("texts", texts, 100, 1_000_000)
    if keep is not None and keep.exists():
        raise InputError(f"--keep: {keep} exists. Name a new folder")
    encoder = Encoder(model)
    documents, questions = docstrings()
    documents, questions = documents[:texts], questions[:_QUERIES]
    if len(documents) < 100:
        raise InputError("this Python has no source files to read. Run the demo with a full one")
    meter = Meter("embedding", len(documents) + len(questions), progress)
    vectors = encoder.embed(documents, meter)
    known, unseen = np.array_split(encoder.embed(questions, meter), 2)

    if keep is not None:
        keep.mkdir(parents=True)
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory() as folder:
        source, target = str(Path(folder, "docstrings.faiss")), str(Path(folder, "upgraded"))
        flat = faiss.IndexFlatIP(vectors.shape[1])
        flat.add(vectors)
        faiss.write_index(flat, source)
        np.save(Path(folder, "queries.npy"), unseen)

        report = migrate(source, scores="original", to=target, queries=known, progress=progress)
        tune(source, to=target, queries=known, progress=progress)
        upgraded = read_index(target)
        truth = flat.search(unseen, _K)[1]
        shared = report.ram["shared matrix"]
        held = sum(size for part, size in report.ram.items() if part not in FIXED_PARTS) - shared
        return Demo(
            str(model or MODEL),
            len(documents),
            len(unseen),
            questions[len(known)],
            diagnose(vectors),
            _measure(flat, vectors.nbytes, unseen, truth, documents),
            _measure(upgraded, held, unseen, truth, documents),
            shared,
            keep,
        )


def _measure(index: Any, ram: int, queries: Floats, truth: Any, documents: list[str]) -> Side:
    def speed(batches: list[Floats]) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            for batch in batches:
                index.search(batch, _K)
            times.append(time.perf_counter() - start)
        return len(queries) / min(times)

    scores, ids = index.search(queries, _K)
    speeds = speed(list(queries[:, None])), speed([queries])
    return Side(ram, recall(truth, ids), *speeds, documents[ids[0, 0]], float(scores[0, 0]))


@view.register
def _(found: Demo) -> Iterator[Part]:
    yield Text(f"{found.texts:,} Python docstrings, embedded with {found.model}", "title")
    yield from diagnosis_parts(found.diagnosis)
    yield Text("The index, upgraded with its original scores", "heading")
    sides = (found.before, found.after)
    yield Table(
        ("", "before: IndexFlatIP", "after: meanbit"),
        [
            ("RAM a vector", *(f"{side.ram_bytes / found.texts:,.0f} B" for side in sides)),
            (
                "RAM, with the shared matrix",
                decimal(found.before.ram_bytes),
                decimal(found.after.ram_bytes + found.shared_bytes),
            ),
            (f"recall@{_K} on {found.queries} new queries", *(f"{s.recall:.3f}" for s in sides)),
            ("queries a second, singly", *(f"{s.single_queries_per_second:,.0f}" for s in sides)),
            ("queries a second, batched", *(f"{s.batch_queries_per_second:,.0f}" for s in sides)),
        ],
    )
    fixed = decimal(sum(RUNTIME.values()))
    yield Text(
        f"A process also takes about {fixed} for meanbit itself, so small indexes save no RAM."
    )
    yield Text(f"The best hit for {found.query!r}", "heading")
    hits = [f"{side.best_score:.4f}  {side.best_hit}" for side in sides]
    yield Table((), list(zip(("before", "after"), hits, strict=True)))
    yield Text("Now try your own vectors:", "advice")
    yield Text("meanbit diagnose STORE", "command")
    if found.folder:
        yield Text(f"The demo's indexes and queries are in {found.folder}.")
