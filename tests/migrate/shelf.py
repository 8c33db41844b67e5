"""A whole backend in one module, with only what the store contract demands: dicts in memory."""

import numpy as np

from meanbit.adapters.contract import Batch, Collection, Layout, NotFound, Option, Store
from meanbit.core.errors import InputError
from meanbit.core.exact import similarity, top_k

SHELVES = {}


def open_store(address, *, write):
    return SHELVES[address]


class Box(Collection):
    metric = "cosine"

    def __init__(self, name, dim, layout=None, space=None):
        self.name = self.identity = name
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


class Shelf(Store):
    def __init__(self, address):
        self.address, self.boxes, self.aliases, self.notes = address, {}, {}, {}

    def open(self, name, vector=None):
        return self.reopen(self.aliases.get(name, name))

    def reopen(self, identity, vector=None):
        if identity not in self.boxes:
            raise NotFound(f"give -c with one of: {list(self.boxes)}")
        return self.boxes[identity]

    def exists(self, name):
        return name in self.boxes

    def options(self, source):
        size = {"originals": 4 * source.dim * source.count()}
        centred = self.offer(source, Layout("centred"), in_place=False)
        return [Option("leave it alone", None, size, size), centred]

    def offer(self, source, wanted, *, in_place):
        if in_place:
            raise InputError("give --to")
        size = {"originals": 4 * source.dim * source.count()}
        return Option("floats", Layout(wanted.scores, "none", None, "float32"), size, size)

    def read_notes(self, to, keys):
        return {key: self.notes[to, key] for key in keys if (to, key) in self.notes}

    def write_notes(self, to, notes, *, replace=True):
        for key, text in notes.items():
            if replace or (to, key) not in self.notes:
                self.notes[to, key] = text

    def delete_notes(self, to, keys):
        for key in keys:
            self.notes.pop((to, key), None)

    def create(self, name, source, layout, space):
        return self.boxes.setdefault(name, Box(name, source.dim, layout, space))

    def switch(self, move):
        self.aliases[move.name] = move.target
        return []

    def switch_back(self, move):
        self.aliases.pop(move.name, None)
        return []
