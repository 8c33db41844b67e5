"""A stream freezes once its mean has settled, in whatever order a store lists the rows."""

import numpy as np
import pytest

import meanbit
from meanbit.core.space.freezing import FreezeSchedule

PLAN = meanbit.PendingSpace(32, scores="centred", min_rows=200, max_rows=1000)


def frozen_at(rows, size):
    """Each write is made by a new process, which reads the stored rows shuffled."""
    stored, random = None, np.random.default_rng(0)
    for count in range(size, len(rows) + 1, size):
        schedule = FreezeSchedule(PLAN, stored)
        if count >= schedule.next_attempt(count):
            if schedule.attempt(
                count, random.permutation(rows[:count]), rows[count - size : count]
            ):
                return count
            stored = schedule.to_json()
    return None


@pytest.mark.parametrize("size", [1, 50, 200])
def test_a_steady_stream_freezes_first_and_a_drifting_one_last(cone, size):
    rows = cone(1200, 32)
    topics = np.random.default_rng(0).normal(0, 0.2, (12, 32)).astype("f4")
    assert frozen_at(rows, size) == 200
    assert frozen_at(rows + np.repeat(topics, 100, axis=0), size) == 1000


def test_a_stream_without_marks_waits_to_see_its_mean_hold(cone):
    rows, schedule = cone(400, 32), FreezeSchedule(PLAN)
    assert not schedule.attempt(300, rows[:300], rows[299:300])
    assert schedule.attempt(400, rows, rows[-1:])


def test_copies_of_one_row_never_freeze(cone):
    assert frozen_at(np.repeat(cone(1, 32), 1200, axis=0), 100) is None


def test_the_marks_of_wide_rows_stay_short(cone):
    plan, rows = meanbit.PendingSpace(8191, scores="centred"), cone(8, 8191)
    schedule = FreezeSchedule(plan)
    for count in range(1, 9):
        schedule.attempt(count, rows[:count], rows[:0])
    assert len(FreezeSchedule(plan, schedule.to_json()).to_json()) < 60_000
