"""The promises that every adapter keeps, checked on each backend's real engine."""

from functools import cache

import numpy as np
import pytest

import meanbit
from integration.conformance.driver import every_driver
from meanbit.core.errors import InputError, SpaceError

DIM = 44
DRIVERS = every_driver()


def cases(*, scores=None, every_metric):
    return [
        pytest.param(driver, kind, metric, id=f"{driver.name}-{kind}-{metric}")
        for driver in DRIVERS
        for kind in driver.codecs
        for metric in (driver.metrics if every_metric else driver.metrics[:1])
        if scores in (None, kind)
    ]


def for_each(**which):
    return pytest.mark.parametrize(("driver", "scores", "metric"), cases(**which))


def needs(driver, *methods):
    for method in set(methods) & set(driver.lacks):
        pytest.skip(f"{driver.name} has no {method}")


@pytest.fixture(scope="module")
def draw(cone):
    def rows(count, seed):
        lengths = np.random.default_rng(seed).uniform(0.8, 1.25, (count, 1))
        return (cone(count, DIM, seed) * lengths).astype(np.float32)

    return rows


@pytest.fixture(scope="module")
def fit(draw):
    @cache
    def fitted(scores, metric, codec):
        return meanbit.fit(draw(600, 0), scores=scores, metric=metric, codec=codec)

    return fitted


@pytest.fixture
def space(fit, driver, scores, metric):
    return fit(scores, metric, driver.codecs[scores])


@pytest.fixture
def subject(driver, space, tmp_path_factory):
    made = driver.upgraded(tmp_path_factory.mktemp("upgraded"), space)
    yield made
    made.close()


@pytest.fixture
def plain(driver, metric, tmp_path_factory):
    made = driver.plain(tmp_path_factory.mktemp("plain"), DIM, metric)
    yield made
    made.close()


class Reference(dict):
    """id: (vector, tag), searched exactly."""

    def __init__(self, space):
        self.space = space

    def upsert(self, ids, vectors, tags):
        self.update(zip(ids, zip(vectors, tags, strict=True), strict=True))

    def delete(self, ids):
        for each in ids:
            del self[each]

    def search(self, queries, k, tag=None):
        ids = [each for each, (_, its) in self.items() if tag in (None, its)]
        if not ids:
            return [[] for _ in queries]
        scores = self.space.score(queries, np.array([self[each][0] for each in ids]))
        return [[(ids[at], row[at]) for at in np.argsort(-row)[:k]] for row in scores]


def assert_same_hits(found, expected, tolerance):
    """Equal scores at every rank, and equal ids except between scores that tie."""
    assert [len(hits) for hits in found] == [len(hits) for hits in expected]
    for hits, truth in zip(found, expected, strict=True):
        slack = float(tolerance * max([1, *(abs(score) for _, score in truth)]))
        assert len({each for each, _ in hits}) == len(hits)
        np.testing.assert_allclose([s for _, s in hits], [s for _, s in truth], atol=slack)
        for each, score in hits:
            assert score == pytest.approx(float(dict(truth).get(each, truth[-1][1])), abs=slack)


def assert_originals(found, written, metric):
    """A cosine store may have normalised what it was given, as Qdrant does."""
    found = np.asarray(found, np.float32)
    if metric == "cosine" and np.allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5):
        written = written / np.linalg.norm(written, axis=1, keepdims=True)
    np.testing.assert_allclose(found, written, atol=1e-5)


def run_operations(driver, subject, reference, draw, plain=None):
    random = np.random.default_rng(7)
    stores = [store for store in (subject, reference, plain) if store is not None]
    kinds = ["upsert", "upsert", "delete", "search", "filtered search", "read"] * 4 + ["reopen"]
    for step, kind in enumerate(["upsert", *random.permutation(kinds), "search"], start=1):
        some = random.permutation(sorted(reference))[: min(5, len(reference) // 2)].tolist()
        if kind == "upsert":
            pool = set(range(90)) - (set(reference) if "delete" in driver.lacks else set())
            ids = random.permutation(sorted(pool))[: 30 if step == 1 else 7].tolist()
            vectors, tags = draw(len(ids), step), random.integers(4, size=len(ids)).tolist()
            for store in stores:
                store.upsert(ids, vectors, tags)
        elif kind == "delete" and kind not in driver.lacks:
            for store in stores:
                store.delete(some)
        elif kind == "reopen" and kind not in driver.lacks:
            subject.reopen()
        elif kind == "read" and kind not in driver.lacks:
            written = np.array([reference[each][0] for each in some])
            assert_originals(subject.read(some), written, reference.space.metric)
            if plain is not None:
                np.testing.assert_allclose(subject.read(some), plain.read(some), atol=1e-5)
        elif kind.endswith("search"):
            tag = int(random.integers(4)) if kind == "filtered search" else None
            request = (draw(3, step), int(random.choice([1, 5, 10, 25])), tag)
            found = subject.search(*request)
            for other in stores[1:]:
                assert_same_hits(found, other.search(*request), driver.tolerance)
        assert subject.count() == len(reference)


def fill(subject, space, vectors):
    reference = Reference(space)
    ids = list(range(len(vectors)))
    for store in (subject, reference):
        store.upsert(ids, vectors, [each % 4 for each in ids])
    return reference


@for_each(scores="original", every_metric=True)
def test_random_operations_give_a_plain_collections_replies(driver, space, subject, plain, draw):
    run_operations(driver, subject, Reference(space), draw, plain)


@for_each(scores="centred", every_metric=True)
def test_random_operations_give_exact_centred_scores(driver, space, subject, draw):
    run_operations(driver, subject, Reference(space), draw)


@for_each(every_metric=False)
def test_short_results_are_not_padded_or_repeated(driver, space, subject, draw):
    queries = draw(2, 1)
    assert subject.search(queries, 5) == [[], []]
    reference = fill(subject, space, draw(3, 2))
    assert_same_hits(subject.search(queries, 5), reference.search(queries, 5), driver.tolerance)
    assert subject.search(queries, 5, tag=3) == [[], []]


@for_each(every_metric=False)
def test_bad_vectors_are_refused_before_any_write(space, subject, draw):
    fill(subject, space, draw(4, 1))
    for value in (np.nan, np.inf):
        bad = draw(3, 2)
        bad[2, 5] = value
        before = bad.copy()
        with pytest.raises(InputError, match="row 2"):
            subject.upsert([10, 11, 12], bad, [0, 0, 0])
        np.testing.assert_array_equal(bad, before)
        with pytest.raises(InputError):
            subject.search(bad[2:], 3)
    with pytest.raises(InputError, match=str(DIM)):
        subject.upsert([10], draw(1, 3)[:, :-1].copy(), [0])
    assert subject.count() == 4


@for_each(every_metric=False)
def test_a_write_past_the_wrapper_fails_or_is_found(driver, space, subject, draw):
    needs(driver, "bypass_upsert")
    reference = fill(subject, space, draw(20, 1))
    added = draw(2, 2)
    try:
        subject.bypass_upsert([50, 51], added, [0, 1])
    except driver.refusal:
        assert subject.count() == 20
    else:
        reference.upsert([50, 51], added, [0, 1])
    assert_same_hits(subject.search(added, 5), reference.search(added, 5), driver.tolerance)


@for_each(every_metric=False)
def test_a_damaged_space_stops_searches_and_writes(driver, space, subject, draw):
    needs(driver, "reopen", "damage")
    fill(subject, space, draw(10, 1))
    subject.damage()
    if driver.reads_space_on_opening:
        with pytest.raises(SpaceError):
            subject.reopen()
        return
    subject.reopen()
    with pytest.raises(SpaceError):
        subject.search(draw(1, 2), 3)
    with pytest.raises(SpaceError):
        subject.upsert([50], draw(1, 3), [0])
