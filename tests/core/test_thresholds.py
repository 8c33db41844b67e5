import numpy as np
import pytest

import meanbit
from meanbit.core.analysis.thresholds import cutoffs, translate_threshold, unrelated_threshold
from meanbit.core.arrays.exact import similarity
from meanbit.core.errors import InputError


def centred(rows, **options):
    return meanbit.fit(rows, scores="centred", codec=None, **options)


@pytest.mark.parametrize("name", ["scifact-e5", "wordnet-e5", "wordnet-minilm"])
def test_one_percent_cutoff_holds_on_other_pairs(real_set, name):
    data = real_set(name)
    seen, left, right = (data.corpus[start:5000:3] for start in range(3))
    space = centred(seen)
    assert 0.005 < (space.score(left, right) >= unrelated_threshold(space, seen)).mean() < 0.02
    for_queries = unrelated_threshold(space, seen, 0.01, data.known)
    assert 0.005 < (space.score(data.queries, right) >= for_queries).mean() < 0.02


def test_translated_cutoff_passes_as_many_other_hits(real_set):
    data = real_set("scifact-e5")
    seen, unseen = data.corpus[::2], data.corpus[1::2]
    space = centred(seen)
    found = translate_threshold(space, 0.8, seen, data.all_queries)
    old = data.all_queries @ unseen.T >= 0.8
    new = space.score(data.all_queries, unseen) >= found.new
    assert new.sum() == pytest.approx(old.sum(), rel=0.05)
    assert (old & new).sum() / old.sum() == pytest.approx(found.overlap, abs=0.03)


@pytest.mark.parametrize(("metric", "old"), [("cosine", 0.85), ("dot", 0.85), ("euclid", -0.3)])
def test_counts_and_overlap_match_a_direct_count(cone, metric, old):
    rows = cone(700, 32)
    space = centred(rows, metric=metric)
    found = translate_threshold(space, old, rows)
    pairs = np.triu_indices(len(rows), 1)
    before = similarity(rows, rows, metric)[pairs] >= old
    after = space.score(rows, rows)[pairs] >= found.new
    assert found.pairs == len(before)
    assert found.old_hits == pytest.approx(before.sum(), abs=2)
    assert found.new_hits == pytest.approx(after.sum(), abs=2) == found.old_hits
    assert found.overlap == pytest.approx((before & after).sum() / before.sum(), abs=1e-3)


def test_original_scores_keep_their_cutoff(cone):
    rows = cone(300, 32)
    found = translate_threshold(meanbit.fit(rows, scores="original"), 0.8, rows)
    assert (found.new, found.overlap) == (0.8, 1.0)


def test_a_cutoff_that_nothing_passes_has_no_translation(cone):
    rows = cone(300, 32)
    assert translate_threshold(centred(rows), 0.9999, rows).new is None


def test_cutoffs_can_be_restated_as_distances(cone):
    rows = cone(300, 32)
    found = cutoffs(centred(rows), rows, old=0.85)
    distances = found.restated(lambda score: 1 - score, "distance")
    assert distances.translation.old == pytest.approx(0.15)
    assert distances.translation.new == pytest.approx(1 - found.translation.new)
    assert distances.unrelated[0][1] > distances.unrelated[1][1]


def test_impossible_requests_are_refused(cone):
    rows = cone(20, 8)
    space = centred(rows)
    for share, cause in ((0, "between 0 and 1"), (5, "between 0 and 1"), (1e-4, "too few")):
        with pytest.raises(InputError, match=cause):
            unrelated_threshold(space, rows, share)
    with pytest.raises(InputError, match="finite"):
        translate_threshold(space, float("nan"), rows)


def test_a_rare_cutoff_is_measured_on_more_pairs(cone):
    rows = cone(4000, 32)
    space = centred(rows)
    assert translate_threshold(space, 0.8, rows).pairs <= 4_000_000
    rare = translate_threshold(space, 0.93, rows)
    assert rare.pairs == 4000 * 3999 // 2
    assert np.triu(space.score(rows, rows) >= rare.new, 1).sum() == pytest.approx(
        np.triu(rows @ rows.T >= 0.93, 1).sum(), abs=2
    )
