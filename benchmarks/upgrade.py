"""What `plan` forecasts, beside what `upgrade` and `finish` then give. Each cell holds both.

python -m benchmarks.upgrade FILE.npz [--rows 5000 20000 80000] [--backends faiss chroma edge]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import faiss
import numpy as np

from benchmarks.common import load, table
from benchmarks.qdrant import Shards
from integration.chroma.support import embedded, names
from meanbit.adapters.registry import open_store
from meanbit.core.checks import slices
from meanbit.migrate.study import application


def faiss_file(folder, rows):
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(rows)
    faiss.write_index(index, str(folder / "docs.faiss"))
    return str(folder / "docs.faiss"), str(folder / "docs.upgraded")


def chroma_folder(folder, rows):
    with embedded(folder / "db") as client:
        docs = client.create_collection("docs", configuration={"hnsw": {"space": "cosine"}})
        for part in slices(len(rows), 5000):
            docs.add(names(len(rows[part]), part.start), rows[part])
    return (f"chroma:{folder}/db",) * 2


def edge_shard(folder, rows):
    with closing(Shards(folder)) as shards:
        shards.create("docs", rows.shape[1])
        for part in slices(len(rows), 1000):
            shards.write("docs", rows[part], part.start)
        shards.settle("docs")
    return (f"edge:{folder}/docs",) * 2


def command(*words):
    """Its JSON, and its peak of resident memory."""
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(
            [sys.executable, "-m", "meanbit.cli", *words, "--json"], stdout=said
        )
        _, status, usage = os.wait4(process.pid, 0)
        said.seek(0)
        assert status == 0, said.read()
        return json.load(said), 1024 * usage.ru_maxrss


def measured(make, rows, data):
    with tempfile.TemporaryDirectory() as folder:
        np.save(asked := Path(folder, "queries.npy"), data.known)
        source, live = make(Path(folder), data.corpus[:rows])
        plan, _ = command("plan", source, "--queries", asked)
        done, peak = command("upgrade", source, "--anyway", "--queries", asked)
        command("finish", source, "--yes")
        with open_store(live, write=True) as store:
            program = store.application(store.open(None))
        ram, time = application.run(program, data.queries[:100])
        after = {"ram": ram, "milliseconds": time, "disk": application.disk_bytes(program)}
    # Where a native setting is advised, `after` is about that, so ours is taken from the options.
    ours = next(choice for choice in plan["choices"] if choice["layout"] == plan["layout"])
    cells = []
    for name, unit, style in ("ram", 1e6, ".0f"), ("disk", 1e6, ".0f"), ("milliseconds", 1, ".2g"):
        forecast = plan["after"][name]
        if plan["instead"] and name != "milliseconds":
            forecast = sum(size for part, size in ours[name].items() if part != "second graph")
        pairs = (plan["before"][name], done["before"][name]), (forecast, after[name])
        cells += [f"{said / unit:{style}} / {found / unit:{style}}" for said, found in pairs]
    return [
        *cells,
        f"{plan['own_peak_ram'] / 1e6:.0f} / {peak / 1e6:.0f}",
        f"{done['seconds']:.0f}",
    ]


def main():
    makers = {"faiss": faiss_file, "chroma": chroma_folder, "edge": edge_shard}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[5000, 20_000, 80_000])
    parser.add_argument("--backends", nargs="+", default=list(makers))
    options = parser.parse_args()
    data = load(options.file)
    sides = [
        f"{what} {side}"
        for what in ("RAM, MB,", "Disk, MB,", "Search, ms,")
        for side in ("before", "after")
    ]
    found = (
        [name, f"{rows:,}", *measured(makers[name], rows, data)]
        for name in options.backends
        for rows in options.rows
    )
    table(["Store", "Rows", *sides, "Peak, MB", "Took, s"], found)


if __name__ == "__main__":
    main()
