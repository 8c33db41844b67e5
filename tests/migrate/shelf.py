"""A whole backend in one module, with little more than the contract demands: dicts in memory."""

import numpy as np

from meanbit.adapters.contract import (
    Assessment,
    Batch,
    Collection,
    Layout,
    Notes,
    NotFound,
    Option,
    Store,
)
from meanbit.adapters.keyvalue import KeyValue
from meanbit.core.arrays.exact import similarity, top_k

SHELVES = {}


def open_store(address, *, write):
    return SHELVES[address]


class Box(Collection):
    metric = "cosine"

    def __init__(self, name, dim, layout=None, space=None):
        self.name, self.identity = name, f"#{name}"
        self.dim, self.layout, self.space, self.rows = dim, layout, space, {}

    def count(self):
        return len(self.rows)

    def list_ids(self, cursor, limit):
        start = cursor or 0
        more = start + limit < len(self.rows)
        return list(self.rows)[start : start + limit], start + limit if more else None

    def read(self, ids, *, check=False):
        found = [each for each in ids if each in self.rows]
        vectors = np.array([self.rows[each] for each in found], np.float32)
        return Batch(found, vectors.reshape(-1, self.dim))

    def write(self, encoded):
        self.rows.update(zip(encoded.ids, encoded.vectors, strict=True))

    def delete(self, ids):
        for each in ids:
            self.rows.pop(each, None)

    def search(self, queries, k, candidates=None):
        held = self.read(self.rows)
        if self.space is None:
            scores = similarity(queries, held.vectors, self.metric)
        else:
            scores = self.space.score(queries, held.vectors)
        return [[held.ids[row] for row in rows] for rows in top_k(scores, k)]


class Texts(KeyValue, dict):
    max_text = 100_000

    async def read(self, keys):
        return {key: self[key] for key in keys if key in self}

    async def write(self, texts, *, replace=True):
        self.update(texts if replace else {**texts, **self})

    async def delete(self, keys):
        for key in keys:
            self.pop(key, None)


class Labels(Notes, dict):
    def of(self, to):
        return self.setdefault(to, Texts())

    def targets(self, near=""):
        return [to for to, texts in self.items() if texts]


class Shelf(Store):
    def __init__(self, address):
        self.address, self.boxes, self.renamed, self.notes = address, {}, {}, Labels()

    def open(self, name, vector=None):
        for box in self.boxes.values():
            if name == box.identity or self.renamed.get(name, f"#{name}") == box.identity:
                return box
        raise NotFound(f"give one of: {list(self.boxes)}")

    def exists(self, name):
        return name.removeprefix("#") in self.boxes

    def assess(self, source, to, *, in_place):
        centred = self.offer(source, Layout("centred"), in_place=False)
        return Assessment([Option("leave it alone", None, centred.ram, centred.disk), centred])

    def offer(self, source, wanted, *, in_place):
        size = {"originals": 4 * source.dim * source.rows}
        return Option("floats", Layout(wanted.scores, "none", None, "float32"), size, size)

    def create(self, name, source, layout, space):
        return self.boxes.setdefault(name, Box(name, source.dim, layout, space))

    def switch(self, move):
        self.renamed[move.name] = move.target
        return []

    def switch_back(self, move):
        self.renamed.pop(move.name, None)
        return []
