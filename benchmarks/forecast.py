"""Recall as forecast from a sample, beside recall measured on the whole set.

python -m benchmarks.forecast FILE.npz ... [--rows N]
"""

import argparse

import meanbit
from benchmarks.common import load, synthetic, table
from meanbit.core.analysis.forecast import forecast, forecast_rows
from meanbit.core.arrays.exact import ExactSearch, recall
from meanbit.core.arrays.sampling import sample_rows

CODECS = ("binary", "binary-centred", "rotated", "allocated")


def errors(dataset, size):
    """Forecast less measured recall for each codec, with 10, 40 and the forecast candidates."""
    corpus, queries = dataset.corpus, dataset.queries
    sample = corpus[sample_rows(len(corpus), size)]
    for codec in CODECS:
        space = meanbit.fit(sample, scores="original", codec=codec, queries=dataset.known)
        expected = forecast(space, sample, total=len(corpus), queries=queries)
        counts = (10, 40, expected.candidates or expected.most_candidates)
        found = ExactSearch(queries, max(counts), space.score_codes).add(space.encode(corpus)).rows
        for count in counts:
            yield expected.recall_at(count).value - recall(dataset.truth, found[:, :count])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--rows", type=int, help="derive a synthetic set of this size from each")
    options = parser.parse_args()
    rows = []
    for real in map(load, options.paths):
        dataset = synthetic(real, options.rows) if options.rows else real
        count, dim = dataset.corpus.shape
        smaller = [size for size in (20_000, 5000) if 2 * size <= count <= 20 * size]
        for size in (min(count, forecast_rows(dim)), *smaller):
            found = list(errors(dataset, size))
            mean, worst = sum(map(abs, found)) / len(found), max(found, key=abs)
            rows.append((dataset.name, f"{size:,} of {count:,}", f"{mean:.3f}", f"{worst:+z.3f}"))
    table(["Set", "Sample", "Mean absolute error", "Worst error"], rows)


if __name__ == "__main__":
    main()
