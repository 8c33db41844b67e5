"""How soon the drift monitor notices a switch of corpus or model, and how often it cries wolf.

python -m benchmarks.drift FILE.npz FILE.npz ...
"""

import logging
import sys
from itertools import permutations

import numpy as np

import meanbit
from benchmarks.common import load, table
from meanbit.core.arrays.exact import ExactSearch

STEADY_STREAMS = 200
SWITCHES = 20
STREAM = 2000
BATCH = 10


def writes_to_alarm(space, *streams):
    """How many rows had been written when the first alarm came; None if none came."""
    alarms = []
    monitor = meanbit.DriftMonitor(alarms.append)
    rows = np.vstack(streams)
    for start in range(0, len(rows), BATCH):
        monitor.observe_writes(space, rows[start : start + BATCH])
        if alarms:
            return start + BATCH
    return None


def alarms_on_searches(space, scores):
    alarms = []
    monitor = meanbit.DriftMonitor(alarms.append)
    for row in scores:
        monitor.observe_results(space, row)
    return bool(alarms)


def best_scores(space, dataset):
    return ExactSearch(dataset.all_queries, 10, space.score).add(dataset.corpus).scores


def main(paths):
    logging.getLogger("meanbit.drift").disabled = True
    random = np.random.default_rng(0)

    def draw(rows):
        return rows[random.integers(len(rows), size=STREAM)]

    datasets = {dataset.name: dataset for dataset in map(load, paths)}
    spaces, unseen, scores, steady = {}, {}, {}, []
    for name, dataset in datasets.items():
        fitted, unseen[name] = np.array_split(random.permutation(dataset.corpus), 2)
        space = spaces[name] = meanbit.fit(fitted, scores="centred", codec=None)
        scores[name] = best_scores(space, dataset)
        streams = range(STEADY_STREAMS)
        writes = sum(writes_to_alarm(space, draw(unseen[name])) is not None for _ in streams)
        searches = sum(alarms_on_searches(space, draw(scores[name])) for _ in streams)
        steady.append((name, f"{writes} of {len(streams)}", f"{searches} of {len(streams)}"))
    table(["Unchanged stream", "False alarms on writes", "On searches"], steady)
    print()

    rows = []
    for old, new in permutations(datasets, 2):
        space = spaces[old]
        if space.dim != spaces[new].dim:
            continue
        counts = [
            writes_to_alarm(space, draw(unseen[old]), draw(unseen[new])) for _ in range(SWITCHES)
        ]
        delay = "missed" if None in counts else max(counts) - STREAM
        shift = meanbit.measure_drift(space, unseen[new]).shift
        later = best_scores(space, datasets[new])
        fired = alarms_on_searches(space, np.vstack([draw(scores[old]), draw(later)]))
        climb = f"{scores[old].mean():.2f} to {later.mean():.2f}" + ", alarm" * fired
        rows.append((old, new, f"{shift:.2f}", delay, climb))
    table(["From", "To", "Shift", "Writes until the alarm, at worst", "Score of results"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
