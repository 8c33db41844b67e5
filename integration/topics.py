"""Embeddings whose topic can change."""

import numpy as np

from meanbit.core.arrays.exact import unit

DIM = 96


def topic(which, count, seed=0):
    """Topic 0 is broad. The others are narrower, and each lies to one side of it."""
    axes = np.random.default_rng(0).standard_normal((16, DIM)) / 4
    side = np.random.default_rng(which).standard_normal(16)
    random = np.random.default_rng([which, seed])
    places = random.standard_normal((count, 16))
    places = 0.8 * side + 0.4 * places if which else places
    return unit(1 + places @ axes + 0.05 * random.standard_normal((count, DIM))).astype(np.float32)
