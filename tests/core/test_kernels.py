import itertools
import os
import platform
import subprocess
import sys

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir

from meanbit.core.arrays.matrix import ByteMatrix
from meanbit.core.codecs.trellis import Trellis
from meanbit.core.kernels.lookup import VARIANTS, choose_variant, emit_lookup
from meanbit.core.kernels.pool import SPARE, thin

# A whole search, compiled for a lesser CPU, against NumPy.
PROGRAM = """
import numpy as np, meanbit
from numba.core.registry import cpu_target
from meanbit.core.kernels.lookup import choose_variant
triple, _, features = cpu_target.target_context.codegen().magic_tuple()
rows = np.random.default_rng(0).standard_normal((3000, 100), np.float32) + 1
space = meanbit.fit(rows, scores="original")
index = meanbit.Index(space, None)
index.add(rows)
exact = space.score_codes(rows[:50], space.encode(rows))
np.testing.assert_allclose(index.search(rows[:50])[0], -np.sort(-exact)[:, :10], atol=1e-4)
print(choose_variant(triple, features))
"""
CPUS = {"avx512": "+avx512f,+avx512bw,+avx2,+fma", "avx2": "+avx2,+fma", "plain": ""}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are the x86 variants")
@pytest.mark.parametrize("variant", CPUS)
def test_each_variant_that_this_cpu_runs_agrees_with_numpy(variant):
    present = llvm.get_host_cpu_features().flatten().split(",")
    if variant != "plain" and VARIANTS[variant][0] not in present:
        pytest.skip(f"this CPU has no {variant}")
    if variant == choose_variant("x86_64", ",".join(present)):
        pytest.skip("every other test runs this variant")
    cpu = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": CPUS[variant]}
    printed = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], env=os.environ | cpu, text=True
    )
    assert printed.strip() == variant


def test_the_neon_variant_compiles_to_its_table_instruction():
    triple = "aarch64-unknown-linux-gnu"
    table, codes = (ir.VectorType(ir.IntType(8), lanes) for lanes in (16, 64))
    function = ir.Function(ir.Module(), ir.FunctionType(codes, [table, codes]), "look_up")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_lookup(builder, choose_variant(triple, ""), *function.args))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(str(function.module))
    module.triple = triple
    assembly = llvm.Target.from_triple(triple).create_target_machine().emit_assembly(module)
    assert assembly.count("tbl") == 4


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 3), (9, 385, 130), (2, 8192, 64)])
def test_byte_products_match_numpy(shape):
    count, dim, width = shape
    random = np.random.default_rng(0)
    points, rows = random.standard_normal((count, dim), "f4"), random.standard_normal((width, dim))
    points[0], rows[0] = 1, 1  # The largest sum that there can be.
    matrix = ByteMatrix.of(rows)
    np.testing.assert_allclose(matrix.rows(), rows, atol=np.abs(rows).max() / 250)
    exact = points @ matrix.rows().T
    np.testing.assert_allclose(matrix.times(points)[:, :width], exact, atol=dim * 2e-3)
    distances = ((points[:, None] - matrix.rows()) ** 2).sum(2)
    np.testing.assert_array_equal(matrix.assign(points), distances.argmin(1))


def test_viterbi_finds_the_closest_of_all_codes():
    trellis = Trellis.design(np.linspace(1.5, 1, 9), 4)
    every = trellis.decode(np.array(list(itertools.product(range(16), repeat=4)), np.uint8))
    values = np.random.default_rng(0).standard_normal((20, trellis.width), "f4")
    nibbles, decoded = trellis.encode(values)
    np.testing.assert_allclose(trellis.decode(nibbles), decoded, atol=1e-6)
    best = [((every - row) ** 2).sum(1).min() for row in values]
    np.testing.assert_allclose(((decoded - values) ** 2).sum(1), best, rtol=1e-4)


def test_the_trellis_beats_sign_bits_on_noise():
    trellis = Trellis.design(np.ones(400), 101)
    values = np.random.default_rng(0).standard_normal((200, 400), "f4")
    assert ((trellis.encode(values)[1] - values) ** 2).mean() < 0.9 * (1 - 2 / np.pi)


def test_thinning_keeps_the_best_through_ties_and_outliers():
    call, random = numba.njit(lambda *arguments: thin(*arguments)), np.random.default_rng(0)
    for turn in range(400):
        held = int(random.integers(3, 300))
        wanted = int(random.integers(1, held - 1))
        most = int(random.integers(wanted, held))
        values = random.standard_normal(held) * 10.0 ** random.integers(
            -20, 20, held if turn % 3 == 0 else 1
        )
        values = (random.integers(-1, 1 + turn % 5, held) if turn % 2 else values).astype("f4")
        scores, positions = np.resize(values, held + SPARE), np.arange(held + SPARE)
        kept, bar = call(scores, positions, held, wanted, most)
        assert wanted <= kept <= most
        np.testing.assert_array_equal(np.sort(values[positions[:kept]]), np.sort(values)[-kept:])
        assert (values >= bar).sum() >= wanted
