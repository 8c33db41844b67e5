"""Run once for each new format: `python -m integration.chroma.stores.write_format`."""

import json
import shutil
import tempfile
from pathlib import Path

import meanbit
from integration.chroma.support import OLD_VECTORS, STORES, embedded, names
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.stored.companion import FORMAT
from meanbit.migrate import tune

SPACES = {
    "compact": meanbit.fit(OLD_VECTORS, scores="original", metric="euclid", code_bytes=12),
    "compact-stream": meanbit.PendingSpace(16, scores="original"),
}

with tempfile.TemporaryDirectory() as folder:
    hits = {}
    with wrap(embedded(folder)) as client:
        for name, space in SPACES.items():
            docs = client.create_collection(name, space=space, embedding_function=None)
            docs.add(names(60), OLD_VECTORS[20:80])
            if docs.space:
                tune(client, name)  # So that some vectors are in the index, and some in its log.
            docs.upsert(names(101), OLD_VECTORS[:101])
            docs.delete(["100"])
            reply = docs.query(OLD_VECTORS[100:103], n_results=3)
            hits[name] = {column: reply[column] for column in ("ids", "distances")}
    Path(folder, "hits.json").write_text(json.dumps(hits))
    shutil.make_archive(STORES / f"format-{FORMAT}", "xztar", folder)
