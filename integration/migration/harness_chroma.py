"""An embedded Chroma store, as an application sees it through the wrapper."""

import numpy as np

from integration.chroma.support import embedded
from integration.migration.harness import Harness, Record
from meanbit.adapters.chroma import wrap
from meanbit.core.storage import write_atomically


class Compact(Harness):
    def __init__(self, folder):
        super().__init__(folder)
        self.store = self.plain = embedded(folder / "chroma")

    def make_id(self, number):
        return f"doc/é {number}" if number % 3 else str(number)

    def fill(self, records):
        settings = {"hnsw:space": "cosine", "hnsw:search_ef": 300, "owner": "tests"}
        docs = self.plain.create_collection("docs", metadata=settings, embedding_function=None)
        docs.add(
            list(records),
            [record.vector for record in records.values()],
            [record.payload for record in records.values()],
            [f"text of {key}" for key in records],
        )
        (self.folder / "source-id").write_text(str(docs.id))

    def _side_of(self, collection):
        if str(collection.id) == (self.folder / "source-id").read_text():
            return "source"
        if "meanbit:space" not in (collection.metadata or {}):
            return None
        # The first upgraded collection; a refit makes another.
        first = self.folder / "target-id"
        if not first.exists():
            write_atomically(first, str(collection.id).encode())
        return "target" if str(collection.id) == first.read_text() else None

    def _open(self, side):
        named = (each for each in self.plain.list_collections() if each.name.startswith("docs"))
        (found,) = (each for each in named if self._side_of(each) == side)
        return wrap(found)

    def upsert(self, side, key, record):
        self._open(side).upsert([key], [record.vector], [record.payload])

    def delete(self, side, key):
        self._open(side).delete([key])

    def contents(self, side):
        reply = self._open(side).get(include=["embeddings", "metadatas"])
        vectors = np.asarray(reply["embeddings"], np.float32)
        return dict(zip(reply["ids"], map(Record, vectors, reply["metadatas"]), strict=True))

    def serving(self):
        named = (each for each in self.plain.list_collections() if each.name == "docs")
        return next(map(self._side_of, named), None)

    def drop_index(self):
        self._open("target").modify(configuration={"hnsw": {"ef_search": 7}})
        return True

    def close(self):
        self.plain.close()


class Servable(Compact):
    """With the vectors in the records, as on a server."""

    def __init__(self, folder):
        super().__init__(folder)
        self.store = wrap(self.plain, servable=True)


class Centred(Compact):
    scores = "centred"


HARNESSES = {"chroma-compact": Compact, "chroma-servable": Servable, "chroma-centred": Centred}
