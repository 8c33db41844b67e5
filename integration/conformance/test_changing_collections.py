"""Streams freeze at the right time, and a tuned recall holds, whoever writes and in what order."""

from contextlib import closing

import numpy as np
import pytest

import meanbit
from integration.conformance.driver import every_driver
from integration.topics import DIM, topic
from meanbit.core.arrays.exact import recall, top_k

# Over HTTP Chroma runs the same code, more slowly.
DRIVERS = [each for each in every_driver() if not each.name.endswith("-http")]
TUNABLE = [each for each in DRIVERS if "original" in each.codecs and "tune" not in each.lacks]


def for_each(drivers):
    return pytest.mark.parametrize("driver", drivers, ids=lambda driver: driver.name)


class Writer:
    """Its ids are in no order, as UUIDs are not."""

    def __init__(self, subject):
        self.subject, self.rows = subject, np.empty((0, DIM), np.float32)
        self.ids = np.random.default_rng(0).permutation(5000)

    def write(self, rows, size, *, restart_every=0):
        for number, start in enumerate(range(0, len(rows), size), start=1):
            part = rows[start : start + size]
            ids = self.ids[len(self.rows) :][: len(part)].tolist()
            self.subject.upsert(ids, part, [0] * len(part))
            self.rows = np.vstack([self.rows, part])
            if restart_every and number % restart_every == 0:
                self.subject.reopen()

    def recall(self, queries):
        truth = self.ids[top_k(self.subject.space().score(queries, self.rows), 10)]
        found = [[each for each, _ in hits] for hits in self.subject.search(queries, 10)]
        return recall(truth, np.array(found))


def stream(driver, folder):
    scores, codec = next(iter(driver.codecs.items()))
    pending = meanbit.PendingSpace(
        DIM, scores=scores, metric="cosine", codec=codec, min_rows=120, max_rows=360
    )
    return closing(driver.upgraded(folder, pending))


@for_each(DRIVERS)
def test_a_steady_stream_freezes_at_its_earliest(driver, tmp_path):
    with stream(driver, tmp_path) as subject:
        writer, rows = Writer(subject), topic(0, 120)
        writer.write(rows[:100], 20, restart_every=4)
        assert subject.space() is None
        writer.write(rows[100:], 20)
        np.testing.assert_allclose(subject.space().mean, rows.mean(0), atol=0.01)
        assert writer.recall(topic(0, 20, seed=1)) >= 0.95


@for_each(DRIVERS)
def test_a_stream_that_keeps_changing_topic_freezes_at_its_latest(driver, tmp_path):
    with stream(driver, tmp_path) as subject:
        writer, rows = Writer(subject), np.vstack([topic(which, 60) for which in range(1, 7)])
        writer.write(rows[:340], 20, restart_every=6)
        assert subject.space() is None
        writer.write(rows[340:], 20)
        assert subject.space() is not None


@for_each(TUNABLE)
def test_a_tuned_recall_holds_for_a_new_topic_and_old_ones_cost_no_more(driver, tmp_path):
    old, asked = topic(0, 900), topic(0, 150, seed=1)
    space = meanbit.fit(old, scores="original", codec=driver.codecs["original"], queries=asked)
    with closing(driver.upgraded(tmp_path, space)) as subject:
        writer = Writer(subject)
        writer.write(old, 900)
        subject.tune(asked)
        subject.reopen()
        tuned = subject.candidates()
        writer.write(topic(0, 200, seed=2), 50)
        assert subject.candidates() <= 1.5 * tuned
        writer.write(topic(1, 600), 30, restart_every=7)
        subject.reopen()
        assert writer.recall(topic(1, 60, seed=1)) >= 0.94
