"""FAISS: codes in `Index`, codes in each native binary index, and centred floats."""

import faiss
import numpy as np

from integration.conformance.driver import Driver, Subject
from meanbit import Space
from meanbit.adapters.faiss import read_index, wrap, write_index


def flat(dim, metric):
    if metric == "euclid":
        return faiss.index_factory(dim, "IDMap2,Flat")
    layers = "IDMap2,L2norm,Flat" if metric == "cosine" else "IDMap2,Flat"
    return faiss.index_factory(dim, layers, faiss.METRIC_INNER_PRODUCT)


class FaissSubject(Subject):
    """FAISS stores no tags, so they become a selector."""

    def __init__(self, index, path=None):
        self.index, self.path, self.tags = index, path, {}

    def upsert(self, ids, vectors, tags):
        self.index.remove_ids(np.array(ids))
        self.index.add_with_ids(vectors, np.array(ids))
        self.tags.update(zip(ids, tags, strict=True))

    def delete(self, ids):
        assert self.index.remove_ids(np.array(ids, np.int64)) == len(ids)

    def search(self, queries, k, tag=None):
        chosen = np.array([each for each, its in self.tags.items() if its == tag], np.int64)
        params = None if tag is None else faiss.SearchParameters(sel=faiss.IDSelectorBatch(chosen))
        sign = -1 if self.index.metric_type == faiss.METRIC_L2 else 1
        return [
            [(int(each), sign * score) for score, each in zip(*row, strict=True) if each >= 0]
            for row in zip(*self.index.search(queries, k, params=params), strict=True)
        ]

    def read(self, ids):
        return np.array([self.index.reconstruct(each) for each in ids])

    def count(self):
        return self.index.ntotal


class PlainSubject(FaissSubject):
    """A normalising index cannot give lengths back, so the originals are kept apart."""

    def __init__(self, index):
        super().__init__(index)
        self.originals = {}

    def upsert(self, ids, vectors, tags):
        super().upsert(ids, vectors, tags)
        self.originals.update(zip(ids, vectors, strict=True))

    def read(self, ids):
        return np.array([self.originals[each] for each in ids])


class UpgradedSubject(FaissSubject):
    damaged = False

    def reopen(self):
        if not self.damaged:
            write_index(self.index, self.path)
        self.index = read_index(self.path)

    def bypass_upsert(self, ids, vectors, tags):
        write_index(self.index, self.path)
        plain = faiss.read_index(str(self.path))
        plain.add_with_ids(vectors, np.array(ids))
        faiss.write_index(plain, str(self.path))
        self.index = read_index(self.path)

    def space(self):
        return self.index.space if isinstance(self.index.space, Space) else None

    def tune(self, queries):
        self.index.tune(0.95, queries)

    def candidates(self):
        return self.index.engine.tuning.candidates

    def damage(self):
        write_index(self.index, self.path)
        self.damaged = True
        for file in self.path.parent.rglob("*"):
            if file.is_file() and file != self.path:
                file.write_bytes(file.read_bytes()[:-40])


class FaissDriver(Driver):
    refusal = RuntimeError

    def __init__(self, name, codecs, kind=None):
        self.name, self.codecs, self.kind = name, codecs, kind

    def plain(self, folder, dim, metric):
        return PlainSubject(flat(dim, metric))

    def upgraded(self, folder, space):
        index = wrap(flat(space.dim, space.metric), space, kind=self.kind)
        return UpgradedSubject(index, folder / "index")


DRIVERS = [
    FaissDriver("faiss-index", {"original": "allocated", "centred": "allocated"}),
    FaissDriver("faiss-floats", {"centred": None}),
    FaissDriver("faiss-binary-flat", {"original": "binary-centred"}, "binary-flat"),
    FaissDriver("faiss-binary-ivf", {"original": "rotated"}, "binary-ivf"),
    FaissDriver("faiss-binary-hnsw", {"original": "rotated", "centred": "rotated"}, "binary-hnsw"),
]
