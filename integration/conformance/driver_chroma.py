"""Chroma's layouts, embedded and over HTTP."""

from functools import partial

import numpy as np
from chromadb.errors import InvalidArgumentError

from integration.chroma import support
from integration.conformance.driver import Driver, Subject
from meanbit import migrate
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.migration.store import store_of
from meanbit.adapters.chroma.stored.settings import DISTANCES

# Every record links to every other at this size, so Chroma's own graph is exact. With fewer links,
# updates and deletes leave a record out of reach now and then, in a plain collection too.
GRAPH = {"ef_search": 1000, "ef_construction": 1000, "max_neighbors": 500}


class ChromaSubject(Subject):
    def __init__(self, connect, metric, space=None, servable=False):
        self.connect, self.metric, self.plain = connect, metric, connect()
        self.wrap = (lambda client: client) if space is None else partial(wrap, servable=servable)
        self.collection = self.wrap(self.plain).create_collection(
            "docs",
            embedding_function=None,
            configuration={"hnsw": {"space": DISTANCES[metric], **GRAPH}},
            **({} if space is None else {"space": space}),
        )

    def upsert(self, ids, vectors, tags):
        _upsert(self.collection, ids, vectors, tags)

    def delete(self, ids):
        self.collection.delete(_names(ids))

    def search(self, queries, k, tag=None):
        where = None if tag is None else {"tag": int(tag)}
        reply = self.collection.query(queries, n_results=k, where=where, include=["distances"])
        top = 0 if self.metric == "euclid" else 1
        return [
            [(int(name), top - distance) for name, distance in zip(names, distances, strict=True)]
            for names, distances in zip(reply["ids"], reply["distances"], strict=True)
        ]

    def read(self, ids):
        reply = self.collection.get(_names(ids), include=["embeddings"])
        vectors = dict(zip(reply["ids"], reply["embeddings"], strict=True))
        return np.array([vectors[name] for name in _names(ids)], np.float32)

    def count(self):
        return self.collection.count()

    def reopen(self):
        self.plain.close()
        self.plain = self.connect()
        self.collection = self.wrap(self.plain).get_collection("docs")

    def bypass_upsert(self, ids, vectors, tags):
        _upsert(self.plain.get_collection("docs"), ids, vectors, tags)

    def space(self):
        return self.collection.space

    def tune(self, queries):
        migrate.tune(self.plain, "docs", queries=queries)

    def candidates(self):
        return store_of(self.plain).open("docs").tuning.candidates(10)

    def damage(self):
        self.plain.delete_collection(f"meanbit-space-{self.collection.id.hex}")

    def close(self):
        self.plain.close()


def _names(ids):
    return [str(each) for each in ids]


def _upsert(collection, ids, vectors, tags):
    collection.upsert(_names(ids), vectors, [{"tag": int(tag)} for tag in tags])


class ChromaDriver(Driver):
    refusal = InvalidArgumentError

    def __init__(self, layout, engine, codecs):
        self.name, self.engine, self.codecs = f"chroma-{layout}-{engine}", engine, codecs

    def _connector(self, folder):
        if self.engine == "embedded":
            return lambda: support.embedded(folder)
        database = support.new_database()
        return lambda: support.over_http(database)

    def plain(self, folder, dim, metric):
        return ChromaSubject(self._connector(folder), metric)

    def upgraded(self, folder, space):
        return ChromaSubject(self._connector(folder), space.metric, space, "servable" in self.name)


LAYOUTS = {
    "centred": {"centred": None},
    "compact": {"original": "allocated", "centred": "allocated"},
}
DRIVERS = [
    ChromaDriver(layout, engine, codecs)
    for layout, codecs in LAYOUTS.items()
    for engine in ("embedded", "http")
]
DRIVERS.append(ChromaDriver("servable", "embedded", {"original": "allocated"}))
