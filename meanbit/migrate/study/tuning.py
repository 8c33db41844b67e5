"""Storing the least effort that meets a recall target, found by measuring the real engine."""

from meanbit.adapters.contract import TunedByCandidates
from meanbit.core.recall.effort import steps
from meanbit.migrate.study.recall import RecallMeter

MOST_CANDIDATES = 4000


def store_least_candidates(tuning: TunedByCandidates, meter: RecallMeter, recall: float) -> None:
    k = meter.k
    most = min(max(MOST_CANDIDATES, 40 * k), meter.searched.count())
    tuning.set_candidates(meter.least_candidates(steps(k + 1, most, 32), recall), k)
