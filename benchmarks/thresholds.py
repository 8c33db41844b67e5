"""Do thresholds found on one half of a set hold on the other half?

python -m benchmarks.thresholds OLD_CUTOFF FILE.npz ...
"""

import sys

import numpy as np

import meanbit
from benchmarks.common import load, table


def measure(dataset, old):
    seen, unseen = np.array_split(np.random.default_rng(0).permutation(dataset.corpus), 2)
    space = meanbit.fit(seen, scores="centred", codec=None)
    left, right = np.array_split(unseen[:8000], 2)
    admitted = (space.score(left, right) >= meanbit.unrelated_threshold(space, seen)).mean()
    yield f"{admitted:.2%}"

    moved = meanbit.translate_threshold(space, old, seen, dataset.known)
    if moved.new is None:
        yield from ("no pair passes", "", "", "")
        return
    yield f"{moved.new:.3f}"
    for queries in (dataset.known, dataset.queries):
        before, after = queries @ unseen.T >= old, space.score(queries, unseen) >= moved.new
        yield f"{after.sum() / before.sum() - 1:+.1%}"
    yield f"{moved.overlap:.0%}"


def main(old, *paths):
    changes = ["Change in hits, new documents", "New queries too"]
    header = ["Set", "The 1% threshold admits", f"{old} becomes", *changes, "Overlap"]
    table(header, ((data.name, *measure(data, float(old))) for data in map(load, paths)))


if __name__ == "__main__":
    main(*sys.argv[1:])
