import numpy as np
import pytest

import meanbit
from meanbit.core.analysis.comparison import evaluate
from meanbit.core.analysis.forecast import forecast
from meanbit.core.analysis.ranking import compare_scores, ndcg
from meanbit.core.arrays.exact import ExactSearch, recall, top_k, unit
from meanbit.core.errors import InputError


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclid"])
@pytest.mark.parametrize("scores", ["original", "centred"])
def test_a_forecast_on_all_rows_is_a_measurement(cone, scores, metric):
    rows, queries = cone(1500, 64), cone(60, 64, 1)
    space = meanbit.fit(rows, scores=scores, metric=metric, codec="binary-centred")
    found = forecast(space, rows, queries=queries)
    exact, rough = space.score(queries, rows), space.score_codes(queries, space.encode(rows))
    for count in (10, 40):
        measured = recall(top_k(exact, 10), top_k(rough, count))
        assert found.recall_at(count).value == pytest.approx(measured, abs=0.004)
    assert found.top1 == pytest.approx((exact.argmax(1) == rough.argmax(1)).mean())
    assert found.top1_rescored == (top_k(rough, 40) == top_k(exact, 1)).any(1).mean()
    assert found.score_error == pytest.approx(np.abs(exact - rough).mean(), rel=1e-3)
    assert recall(top_k(exact, 10), top_k(rough, found.candidates)) >= 0.95
    assert not found.extrapolated


def test_hamming_forecast_matches_counted_bits(cone):
    rows, queries = cone(1500, 64), cone(200, 64, 1)
    space = meanbit.fit(rows, scores="original", codec="binary-centred")
    differing = np.bitwise_count(space.query_bits(queries)[:, None] ^ space.encode(rows)).sum(2)
    measured = recall(top_k(space.score(queries, rows), 10), top_k(-differing.astype(int), 40))
    found = forecast(space, rows, queries=queries, hamming=True)
    assert found.recall_at(40).value == pytest.approx(measured, abs=0.02)


def test_forecast_from_a_fifth_of_real_rows_is_close(real_set):
    data = real_set("wordnet-e5")
    sample = data.corpus[::5]
    space = meanbit.fit(sample, scores="original", codec="binary-centred")
    expected = forecast(space, sample, total=len(data.corpus), queries=data.queries)
    found = ExactSearch(data.queries, 200, space.score_codes).add(space.encode(data.corpus)).rows
    assert expected.extrapolated
    for count in (10, 40, 200):
        measured = recall(data.truth, found[:, :count])
        assert expected.recall_at(count).value == pytest.approx(measured, abs=0.03)


def test_stand_ins_never_find_themselves_and_get_a_margin(cone):
    rows = cone(1500, 64)
    space = meanbit.fit(rows, scores="original", codec="binary-centred")
    own, real = forecast(space, rows), forecast(space, rows, queries=cone(500, 64, 1))
    assert own.stand_ins
    assert own.top1 == pytest.approx(real.top1, abs=0.1)
    assert own.candidates > real.candidates


def test_duplicates_cost_no_recall(cone):
    rows = np.repeat(cone(30, 64), 25, axis=0)
    space = meanbit.fit(rows, scores="original", codec="binary-centred")
    assert forecast(space, rows).codes_alone.value == 1


def test_a_target_out_of_reach_has_no_candidates(cone):
    rows = np.abs(cone(3000, 16))
    space = meanbit.fit(rows, scores="original", codec="binary")
    found = forecast(space, rows, most_candidates=100)
    assert found.candidates is None
    assert found.rescored.value < 0.2


def test_evaluate_ranks_codecs_and_prices_projections(cone):
    rows = cone(1200, 96)
    projections = [meanbit.Projection("pca", 48), meanbit.Projection("random", 48)]
    found = evaluate(rows, cone(90, 96, 1), projections=projections)
    recalls = {trial.label: trial.forecast.codes_alone.value for trial in found.trials}
    assert recalls["allocated"] > recalls["binary-centred"] > recalls["binary"]
    assert 1 > recalls["pca 48, floats"] > recalls["random 48, floats"]
    assert found.trials[0].forecast.queries == 60
    assert {trial.vector_bytes for trial in found.trials[:3]} == {12}
    growing = [trial.forecast.codes_alone.value for trial in found.by_size]
    assert growing == sorted(growing)


@pytest.mark.parametrize("shape", [(2, 3), (5, 384), (40, 7)])
def test_evaluate_copes_with_tiny_inputs(cone, shape):
    assert all(trial.forecast.rescored.value > 0.95 for trial in evaluate(cone(*shape)).trials)


def test_ndcg_by_hand():
    expected = (1 / np.log2(3) + 2 / np.log2(4)) / (2 + 1 / np.log2(3) + 1 / np.log2(4))
    assert ndcg(["x", "a", "b"], {"a": 1, "b": 2, "lost": 1, "x": 0}) == pytest.approx(expected)


def test_query_mean_is_recommended_when_queries_share_an_offset(cone):
    rows = cone(1500, 32)
    random = np.random.default_rng(0)
    queries = rows[:150] + random.normal(0, 0.03, (150, 32)) + 0.8 * unit(rows[:1] - rows[1:2])
    found = compare_scores(rows, queries, [{row: 1} for row in range(150)])
    assert found.recommended == "query mean"
    assert found.rows[2].gain.low > 0
    assert compare_scores(rows, queries[:9], [{n: 1} for n in range(9)]).recommended == "original"


def test_real_judgements_show_that_the_corpus_mean_can_hurt(real_set):
    data = real_set("scifact-e5")
    judgements = [{} for _ in data.all_queries]
    for query, document, grade in data.qrels.tolist():
        judgements[query][document] = grade
    found = compare_scores(data.corpus, data.all_queries, judgements)
    assert [row.ndcg.value for row in found.rows] == pytest.approx([0.678, 0.653, 0.683], abs=0.003)
    assert found.recommended == "original"


def test_judgements_that_match_nothing_are_refused(cone):
    rows = cone(50, 8)
    for judgements, cause in (
        ([{"a": 1}] * 2, "1 of the 1 judged documents"),
        ([{}] * 2, "no query"),
        ([], "got 0"),
    ):
        with pytest.raises(InputError, match=cause):
            compare_scores(rows, rows[:2], judgements)


def test_under_euclid_a_forecast_ranks_as_the_scan_does(cone):
    rows, queries = cone(3000, 64), cone(60, 64, 1)
    rows[::50, 0] += 100
    space = meanbit.fit(rows, scores="original", metric="euclid")
    index = meanbit.Index(space)
    index.add(rows)
    found = index.search(queries, candidates=40)[1]
    measured = recall(top_k(space.score(queries, rows), 10), found)
    expected = forecast(space, rows, queries=queries).recall_at(40).value
    assert expected == pytest.approx(measured, abs=0.01)
