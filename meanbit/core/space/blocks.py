"""Vectors that join the output of several encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from meanbit.core.arrays.exact import unit
from meanbit.core.checks import MAX_DIM, Floats, check_count
from meanbit.core.errors import InputError


@dataclass(frozen=True)
class Block:
    """`width` adjacent columns from one encoder.

    Leave `centre` off for an encoder with no common component, such as hashed symbols.
    The block enters the joined vector at length `weight`.
    """

    width: int
    centre: bool = True
    weight: float = 1.0
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "width", check_count("a block's width", self.width, 1, MAX_DIM))
        if not 1e-6 <= self.weight <= 1e6:
            raise InputError(f"a block's weight must be from 1e-6 to 1e6, got {self.weight!r}")
        object.__setattr__(self, "weight", float(self.weight))
        object.__setattr__(self, "centre", bool(self.centre))


def block_columns(blocks: Sequence[Block], dim: int) -> list[slice]:
    stops = list(accumulate(block.width for block in blocks))
    if not stops or stops[-1] != dim:
        raise InputError(
            f"the blocks cover {stops[-1] if stops else 0} columns, but the vectors have {dim}. "
            "List every block, in order"
        )
    return [slice(stop - block.width, stop) for block, stop in zip(blocks, stops, strict=True)]


def unit_blocks(rows: Floats, blocks: Sequence[Block]) -> Floats:
    return np.hstack([unit(rows[:, part]) for part in block_columns(blocks, rows.shape[1])])


def block_means(rows: Floats, blocks: Sequence[Block]) -> Floats:
    """The mean of each centred block of `unit_blocks`, over the rows that have that block."""
    mean = np.zeros(rows.shape[1], np.float32)
    for block, part in zip(blocks, block_columns(blocks, rows.shape[1]), strict=True):
        if block.centre:
            mean[part] = rows[:, part].sum(0, np.float64) / max(rows[:, part].any(1).sum(), 1)
    return mean


def join_blocks(rows: Floats, mean: Floats, blocks: Sequence[Block]) -> Floats:
    """Centre, weigh and join `unit_blocks`. A block of zeros is absent, and stays zero."""
    joined = []
    for block, part in zip(blocks, block_columns(blocks, len(mean)), strict=True):
        present = rows[:, part].any(1, keepdims=True)
        joined.append(unit(rows[:, part] - mean[part]) * present * np.float32(block.weight))
    return np.hstack(joined)
