"""Fixtures for every suite."""

import gc
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from benchmarks.common import load
from meanbit.core.arrays.exact import unit

DATA = Path(os.environ.get("MEANBIT_DATA", "data"))


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks every backend's modules.


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def cone():
    """cone(n, d, seed): unit vectors with a long mean and a falling spectrum, as e5 gives.

    Seeds draw other rows from one distribution.
    """

    def draw(n, d, seed=0):
        model = np.random.default_rng([d, 1])
        mean = unit(model.standard_normal((1, d)))
        axes = np.linalg.qr(model.standard_normal((d, d)))[0] if d <= 512 else None
        noise = np.random.default_rng(seed).standard_normal((n, d)) / np.sqrt(8 + np.arange(d))
        noise = noise if axes is None else noise @ axes
        return unit(0.9 * mean + 0.44 * unit(noise)).astype(np.float32)

    return draw


@pytest.fixture(scope="session")
def real_set():
    """real_set(name): real embeddings from the folder in MEANBIT_DATA; skips without them."""

    @cache
    def read(name):
        path = DATA / f"{name}.npz"
        if not path.exists():
            pytest.skip(f"{path.name} is not in the folder that MEANBIT_DATA names")
        return load(path)

    return read
