"""Recall and RAM of an IndexFlatIP after `meanbit migrate`, with and without sample queries.

python -m benchmarks.faiss_migration FILE.npz ... [--binary]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import faiss
import numpy as np

from benchmarks.common import load, table
from meanbit.adapters.faiss import read_index
from meanbit.core.arrays.exact import recall

COMMAND = [sys.executable, "-c", "from meanbit.cli import main; main()", "migrate"]


def measure(dataset, folder, kind, with_queries):
    target = folder / f"{kind}-{with_queries}"
    flags = ["--scores", "original", "--to", target, "--json"]
    flags += ["--queries", folder / "queries.npy"] * with_queries + ["--index", kind] * bool(kind)
    done = subprocess.run([*COMMAND, folder / "flat.faiss", *flags], capture_output=True, text=True)
    row = [dataset.name, kind or "Index", "yes" if with_queries else "no"]
    if done.returncode:
        print(done.stdout[-600:], done.stderr[-600:], file=sys.stderr)
        return [*row, "refused", "", "", "", ""]
    index = read_index(target)
    found = recall(dataset.truth, index.search(dataset.queries, 10)[1])
    tuning = index.engine.tuning
    sizes = [f"{index.nbytes / index.ntotal:.1f}", f"{index.space.nbytes / 1000:,.0f}"]
    return [*row, f"{found:.3f}", *sizes, tuning.candidates, f"{tuning.probed_share:.0%}"]


def rows(path, kinds):
    dataset = load(path)
    with tempfile.TemporaryDirectory() as name:
        folder, flat = Path(name), faiss.IndexFlatIP(dataset.corpus.shape[1])
        flat.add(dataset.corpus)
        faiss.write_index(flat, str(folder / "flat.faiss"))
        np.save(folder / "queries.npy", dataset.known)
        return [measure(dataset, folder, kind, given) for kind in kinds for given in (False, True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--binary", action="store_true", help="FAISS's binary indexes instead")
    arguments = parser.parse_args()
    kinds = ["binary-flat", "binary-ivf", "binary-hnsw"] if arguments.binary else [None]
    header = ["Set", "Target", "`--queries`", "Recall@10", "RAM, B a vector", "Space, kB"]
    found = [row for path in arguments.files for row in rows(path, kinds)]
    table([*header, "Candidates", "Scanned"], found)


if __name__ == "__main__":
    main()
