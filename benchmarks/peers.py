"""meanbit beside its peers on any embedding file: recall per byte, then speed at equal recall.

python -m benchmarks.peers FILE.npz [FILE.npz ...] [--only recall|lengths|speed] [--rows N]

The peers need `pip install rabitqlib turbovec scann lorann`, and Qdrant's the `qdrant` extra.
"""

import argparse

from benchmarks import recall, speed
from benchmarks.common import load, synthetic


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help=".npz files of `corpus` and `queries`")
    parser.add_argument("--only", choices=["recall", "lengths", "speed"])
    parser.add_argument("--rows", type=int, help="derive a synthetic set of this many rows")
    parser.add_argument("--dim", type=int, help="derive a synthetic set of this dimension")
    parser.add_argument("--match", default="", help="time only the indexes whose name matches")
    options = parser.parse_args()
    datasets = [load(file) for file in options.files]
    if options.rows or options.dim:
        datasets = [synthetic(dataset, options.rows, options.dim) for dataset in datasets]
    if options.only in (None, "recall"):
        recall.report(datasets)
    if options.only in (None, "lengths"):
        recall.report_lengths(datasets)
    if options.only in (None, "speed"):
        for dataset in datasets:
            speed.report(dataset, options.match)


if __name__ == "__main__":
    main()
