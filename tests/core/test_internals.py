"""What we rely on in Numba and NumPy beyond their documentation."""

import mmap

import numba
import numpy as np
import pytest

from meanbit.core.kernels import _internals


def test_numba_still_has_what_the_kernels_import():
    used = (_internals.AbstractTemplate, _internals.get_or_insert_function, _internals.infer_global)
    assert all(map(callable, used))


def test_numba_still_turns_reference_counts_off():
    with pytest.raises(Exception, match="NRT required"):
        numba.njit(**_internals.NO_REFERENCE_COUNTS)(lambda: [1, 2][0:1][0])()


def test_a_mapped_array_still_leads_to_its_mapping(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((4, 4)))
    assert isinstance(np.load(tmp_path / "rows.npy", mmap_mode="r").base, mmap.mmap)
