"""Storing the least effort that meets a recall target, found by measuring the real engine."""

import numpy as np

from meanbit.adapters.contract import TunedByCandidates
from meanbit.migrate.study.recall import RecallMeter

MOST_CANDIDATES = 4000


def store_least_candidates(tuning: TunedByCandidates, meter: RecallMeter, recall: float) -> None:
    k = meter.k
    most = max(k + 1, min(max(MOST_CANDIDATES, 40 * k), meter.searched.count()))
    settings = np.unique(np.geomspace(k + 1, most, 32).round().astype(int)).tolist()
    tuning.set_candidates(meter.least_candidates(settings, recall), k)
