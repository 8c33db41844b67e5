import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meanbit
from meanbit.core.analysis.drift import MAX_SOURCES, DriftMonitor, measure_drift
from meanbit.core.errors import InputError


@pytest.fixture
def space(cone):
    return meanbit.fit(cone(2000, 32), scores="centred", codec=None)


@pytest.fixture
def alarms():
    return []


@pytest.fixture
def monitor(alarms):
    return DriftMonitor(alarms.append)


def moved(rows):
    return rows + np.float32(0.05)


@pytest.mark.parametrize("after", ["scifact-minilm", "wordnet-e5"])
def test_a_real_switch_is_noticed_within_500_writes(real_set, monitor, alarms, after):
    before = real_set("wordnet-minilm").corpus
    space = meanbit.fit(before[:5000], scores="centred", codec=None)
    monitor.observe_writes(space, before[5000:])
    assert not alarms
    monitor.observe_writes(space, real_set(after).corpus[:500])
    assert [alarm.signal for alarm in alarms] == ["writes"]


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_only_a_moved_mean_calls_for_a_refit(cone, scores, metric):
    space = meanbit.fit(30 * cone(1000, 32), scores=scores, metric=metric, codec="binary")
    assert measure_drift(space, 30 * cone(1000, 32, 1)).shift < 0.05
    assert measure_drift(space, 30 * moved(cone(1000, 32, 1))).refit


def test_small_samples_raise_no_alarm_by_chance(cone):
    for seed in range(20):
        space = meanbit.fit(cone(10, 32, seed), scores="centred", codec=None)
        assert not measure_drift(space, cone(5, 32, 100 + seed)).refit


def test_blocks_are_watched_only_where_they_are_centred(cone):
    def rows(seed, symbols=0.0, model=0.0):
        noise = np.random.default_rng(seed).standard_normal((1000, 16))
        return np.hstack([noise + 2 + symbols, cone(1000, 32, seed) + model])

    blocks = [meanbit.Block(16, centre=False), meanbit.Block(32)]
    space = meanbit.fit(rows(0), scores="centred", codec=None, blocks=blocks)
    assert not measure_drift(space, rows(1, symbols=-4)).refit
    assert measure_drift(space, rows(1, model=0.05)).refit


def test_one_alarm_for_each_episode(cone, space, monitor, alarms, caplog):
    for rows in (cone(900, 32, 1), moved(cone(3000, 32, 2))) * 2:
        monitor.observe_writes(space, rows, source="docs")
    assert [(alarm.source, alarm.signal) for alarm in alarms] == [("docs", "writes")] * 2
    assert [record.name for record in caplog.records] == ["meanbit.drift"] * 2
    assert monitor.status("docs").drifting


def test_batch_sizes_and_threads_do_not_matter(cone, space):
    rows = moved(cone(400, 32, 1))
    whole, single = DriftMonitor(), DriftMonitor()
    whole.observe_writes(space, rows)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: single.observe_writes(space, row), rows))
    assert single.status().writes == 400
    assert single.status().shift == pytest.approx(whole.status().shift, rel=1e-5)
    assert whole.status().shift == pytest.approx(measure_drift(space, rows).shift, rel=1e-5)


def test_scores_that_climb_towards_one_raise_an_alarm(space, monitor, alarms):
    random = np.random.default_rng(0)
    for level, expected in ((0.4, []), (0.45, []), (0.2, []), (0.75, ["results"])):
        for _ in range(500):
            monitor.observe_results(space, [random.normal(level, 0.1), -np.inf])
        monitor.observe_results(space, [])
        assert [alarm.signal for alarm in alarms] == expected
    status = monitor.status()
    assert (status.first_similarity, status.similarity) == pytest.approx((0.4, 0.75), abs=0.02)


def test_a_new_space_starts_afresh(cone, space, monitor):
    rows = moved(cone(500, 32, 1))
    monitor.observe_writes(space, rows)
    monitor.observe_writes(meanbit.fit(rows, scores="centred", codec=None), rows)
    assert (monitor.status().writes, monitor.status().drifting) == (500, False)


def test_a_failing_callback_does_not_fail_the_write(cone, space, caplog):
    DriftMonitor(lambda alarm: 1 / 0).observe_writes(space, moved(cone(500, 32)))
    assert "ZeroDivisionError" in caplog.text


def test_memory_is_bounded(cone, space, monitor):
    rows = cone(1000, 32, 1)
    tracemalloc.start()
    for _ in range(50):
        monitor.observe_writes(space, rows)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 50_000
    for number in range(MAX_SOURCES + 1):
        monitor.observe_results(space, [0.5], source=f"tenant {number}")
    assert (monitor.status("tenant 0").queries, monitor.status("tenant 1").queries) == (0, 1)


@pytest.mark.parametrize("options", [{"window": 3}, {"max_shift": 0}, {"on_drift": "log"}])
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        DriftMonitor(**options)
