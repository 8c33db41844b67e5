"""Seeded writes to a folder whose every document says which vector its record must have."""

import os
import random
import signal
import threading
from typing import NamedTuple

import numpy as np

import meanbit
from integration.chroma.support import embedded
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.api import RawCollection
from meanbit.adapters.chroma.layouts.compact.in_folder import files, log

DIM, NAMES = 32, 150
SETTINGS = {"scores": "original", "metric": "euclid", "codec": "rotated"}


def vectors_of(documents):
    seeds = ([int(part) for part in text.split()] for text in documents)
    rows = [np.random.default_rng(seed).standard_normal(DIM, np.float32) for seed in seeds]
    return np.array(rows).reshape(-1, DIM)


def create(client, *, stream=False):
    sample = vectors_of(f"{n} 0" for n in range(100))
    plan = meanbit.fit(sample, **SETTINGS)
    if stream:
        plan = meanbit.PendingSpace(DIM, **SETTINGS, min_rows=60, max_rows=60)
    # Chroma then saves its own graph every few writes, so that failures meet that too.
    often = {"hnsw": {"sync_threshold": 30}}
    return client.create_collection("docs", None, often, embedding_function=None, space=plan)


class Change(NamedTuple):
    method: str
    documents: dict

    @classmethod
    def drawn(cls, draw):
        method = draw.choice(["add", "upsert", "upsert", "update", "delete", "unwrapped delete"])
        numbers = draw.sample(range(NAMES), draw.choice([1, 4] if "delete" in method else [1, 25]))
        return cls(method, {str(n): f"{n} {draw.randrange(2**30)}" for n in numbers})

    def send(self, client, docs):
        ids, texts = list(self.documents), list(self.documents.values())
        if "delete" in self.method:
            (docs if self.method == "delete" else client.plain.get_collection("docs")).delete(ids)
        else:
            getattr(docs, self.method)(ids, vectors_of(texts), documents=texts)

    def after(self, held):
        if "delete" in self.method:
            return {name: text for name, text in held.items() if name not in self.documents}
        if self.method == "add":
            return self.documents | held
        given = self.documents.items()
        return held | {n: text for n, text in given if self.method == "upsert" or n in held}


def checked_contents(docs):
    """Each record's document, once its vector is known to be its own and searches to find it."""
    reply = docs.get(include=["documents", "embeddings"])
    if reply["ids"]:
        vectors = vectors_of(reply["documents"])
        np.testing.assert_array_equal(reply["embeddings"], vectors)
        hits = docs.query(vectors, n_results=1)
        assert hits["documents"] == [[text] for text in reply["documents"]]
        np.testing.assert_allclose(hits["distances"], 0, atol=1e-4)
    return dict(zip(reply["ids"], reply["documents"], strict=True))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _aim(owner, name, *, after, skip, then=lambda *_: None):
    original, left = getattr(owner, name), iter(range(skip, -1, -1))

    def deadly(*arguments, **named):
        if next(left):
            return original(*arguments, **named)
        if after:
            result = original(*arguments, **named)
            if hasattr(result, "send"):
                next(result.__await__(), None)
            then(*arguments)
        return die()

    setattr(owner, name, deadly)


def _tear(entries, _):
    os.truncate(entries.path, entries.length - 9)


MOMENTS = {
    "between our write and Chroma's": lambda n: _aim(RawCollection, "send", after=False, skip=n),
    "after Chroma's write": lambda n: _aim(RawCollection, "send", after=True, skip=n),
    "after Chroma's delete": lambda n: _aim(RawCollection, "delete", after=True, skip=n // 4),
    "inside a log entry": lambda n: _aim(log.Log, "append", after=True, skip=n, then=_tear),
    "before a file is replaced": lambda n: _aim(os, "replace", after=False, skip=n // 2),
    "after a file is replaced": lambda n: _aim(os, "replace", after=True, skip=n // 2),
    "at any time": lambda n: threading.Timer(0.05 + random.Random(n).random() / 5, die).start(),
}


def write_until_killed(folder, seed, moment, pipe):
    """Sends each change before it is made, and None once it has returned."""
    files.LEAST_LOG_BYTES, draw = 30_000, random.Random(seed)
    client = wrap(embedded(folder))
    docs = client.get_collection("docs")
    MOMENTS[moment](draw.randrange(12))
    while True:
        pipe.send(change := Change.drawn(draw))
        change.send(client, docs)
        pipe.send(None)
