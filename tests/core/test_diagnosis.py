import tracemalloc

import numpy as np
import pytest

import meanbit
from meanbit.core.analysis.diagnosis import diagnose
from meanbit.core.arrays.exact import unit
from meanbit.core.errors import InputError


def isotropic(n, d, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d), np.float32)


@pytest.mark.parametrize("name", ["scifact-e5", "wordnet-e5"])
def test_real_e5_is_a_narrow_band_that_centring_removes(real_set, name):
    found = diagnose(real_set(name).corpus)
    assert found.verdict == "narrow"
    assert "narrow band" in found.advice
    assert found.raw.mean > 0.7
    assert abs(found.centred.mean) < 0.05
    assert found.centred.spread > 2 * found.raw.spread


def test_real_minilm_leans_only_a_little(real_set):
    assert diagnose(real_set("scifact-minilm").corpus).verdict == "mild"


@pytest.mark.parametrize("shape", [(3000, 64), (12, 384), (40, 8), (60, 2000)])
def test_isotropic_vectors_are_called_centred_however_few(shape):
    for seed in range(5):
        found = diagnose(isotropic(*shape, seed))
        assert found.verdict == "centred"
        assert "already centred" in found.advice
        assert "will not help" in found.advice


def test_figures_match_the_full_matrix(cone):
    rows = cone(1500, 48)
    found = diagnose(rows * np.random.default_rng(0).uniform(1, 500, (1500, 1)))
    centred = unit(rows - rows.mean(0))
    for pairs, vectors in ((found.raw, rows), (found.centred, centred)):
        cosines = (vectors @ vectors.T)[np.triu_indices(len(rows), 1)]
        assert pairs.mean == pytest.approx(cosines.mean(), abs=0.005)
        assert pairs.spread == pytest.approx(cosines.std(), rel=0.03)
        assert (cosines > pairs.cutoff).mean() == pytest.approx(0.01, abs=0.003)
        assert sum(pairs.histogram) == pytest.approx(1)
    assert found.energy_share == pytest.approx((rows.mean(0) ** 2).sum(), abs=1e-4)
    variances = np.linalg.eigvalsh(np.cov(rows.T))[::-1]
    np.testing.assert_allclose(found.spectrum, variances / variances.sum(), atol=1e-4)
    assert found.lengths_vary
    assert not diagnose(rows).lengths_vary


def test_rows_sorted_by_topic_do_not_pass_for_a_lean():
    topics = np.repeat(isotropic(400, 64), 50, axis=0)
    assert abs(diagnose(topics + 0.1 * isotropic(len(topics), 64, 1)).raw.mean) < 0.02


def test_memory_is_far_below_a_matrix_of_pairs():
    rows = isotropic(50_000, 16)
    tracemalloc.start()
    found = diagnose(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.rows, found.sampled) == (50_000, 20_000)
    assert peak < 40e6


def test_symmetric_blocks_are_left_alone(cone):
    symbols = np.sign(isotropic(2000, 64))
    symbols[::7] = 0
    rows = np.hstack([symbols, cone(2000, 32)])
    found = diagnose(rows, blocks=[meanbit.Block(64, name="symbols"), 32])
    assert [(b.name, b.start, b.centre) for b in found.blocks] == [
        ("symbols", 0, False),
        ("block 2", 64, True),
    ]
    assert found.advice == "Centre block 2. Leave alone what is already centred: symbols."
    with pytest.raises(InputError, match="cover 97 columns"):
        diagnose(rows, blocks=[64, 33])


def test_identical_rows_are_called_out():
    assert "same way" in diagnose(np.ones((50, 8))).advice


def test_bad_rows_are_named():
    rows = isotropic(10, 4)
    rows[6] = 0
    assert diagnose(rows).sampled == 9
    with pytest.raises(InputError, match="at least 2 rows"):
        diagnose(rows[:1])
