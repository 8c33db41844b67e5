"""How far a set of embeddings leans one way, and what centring would do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.arrays.exact import lengths, unit
from meanbit.core.arrays.moments import second_moment
from meanbit.core.checks import (
    MIN_LENGTH,
    Floats,
    Metric,
    as_vectors,
    check_choice,
    refuse_packed_bits,
)
from meanbit.core.errors import InputError
from meanbit.core.space.blocks import Block, block_columns

Verdict: TypeAlias = Literal["centred", "mild", "narrow"]

DIAGNOSIS_ROWS = 20_000
HISTOGRAM_BINS = 200
# Verdicts go by the mean cosine of random pairs, which estimates the squared length of the mean.
CENTRED_BELOW = 0.01
NARROW_FROM = 0.3

_PAIR_GROUP = 32
_WIDEST_SPECTRUM = 1536


@dataclass(frozen=True)
class PairScores:
    """Cosines of random pairs. `histogram` holds their shares in equal bins from -1 to 1."""

    mean: float
    spread: float
    low: float
    high: float
    cutoff: float  # 1% of the pairs score higher
    histogram: tuple[float, ...]


@dataclass(frozen=True)
class BlockDiagnosis:
    name: str
    start: int
    width: int
    mean_length: float
    raw: PairScores
    centred: PairScores
    verdict: Verdict
    centre: bool  # what to pass as Block(centre=...)


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. `verdict` is "centred", "mild" or "narrow"."""

    rows: int
    sampled: int
    dim: int
    mean_length: float  # of the mean of the unit vectors
    energy_share: float  # the part of each unit vector's squared length that the mean takes
    lengths_vary: bool
    raw: PairScores
    centred: PairScores
    spectrum: tuple[float, ...]  # each principal axis's share of the centred variance
    verdict: Verdict
    advice: str
    blocks: tuple[BlockDiagnosis, ...] = ()


def diagnose(
    vectors: ArrayLike,
    *,
    blocks: Sequence[Block | int] | None = None,
    metric: Metric = "cosine",
    seed: int = 0,
) -> Diagnosis:
    """Compare raw and centred cosines on a uniform sample of `vectors` (n, d).

    `blocks` gives the parts of a vector that joins several encoders, or just their widths. Zero
    vectors are left out. It reads 20,000 rows at most. Bad rows raise `InputError`.
    """
    check_choice("metric", metric, ("cosine", "dot", "euclid"))
    rows = as_vectors(vectors)
    refuse_packed_bits(rows)
    size = min(len(rows), DIAGNOSIS_ROWS)
    sample = rows[np.random.default_rng(seed).choice(len(rows), size, replace=False)]
    by_block = _by_block(sample, blocks) if blocks else ()
    directions = _directions(sample, "vectors")
    mean_length, raw, centred, verdict = _measure(directions)
    sizes = lengths(sample)
    return Diagnosis(
        rows=len(rows),
        sampled=len(directions),
        dim=rows.shape[1],
        mean_length=mean_length,
        energy_share=mean_length**2,
        lengths_vary=bool(sizes.std(dtype=np.float64) > 0.01 * sizes.mean(dtype=np.float64)),
        raw=raw,
        centred=centred,
        spectrum=_spectrum(directions),
        verdict=verdict,
        advice=_block_advice(by_block) if by_block else _advice(verdict, raw, centred),
        blocks=by_block,
    )


def _directions(sample: Floats, name: str) -> Floats:
    directions = unit(sample[lengths(sample)[:, 0] >= MIN_LENGTH])
    if len(directions) < 2:
        raise InputError(f"{name}: comparing pairs takes at least 2 rows that are not all zero")
    return directions


def _measure(directions: Floats) -> tuple[float, PairScores, PairScores, Verdict]:
    mean = directions.mean(0, dtype=np.float64)
    raw = _pair_scores(directions)
    centred = _pair_scores(unit(directions - mean.astype(np.float32)))
    count = len(directions)
    # A few rows have a long mean by chance alone; this is the mean cosine over all pairs.
    lean = (count * float(mean @ mean) - 1) / (count - 1)
    chance = 4 * min(raw.spread, 1 / directions.shape[1] ** 0.5) / count
    verdict: Verdict = "mild" if lean < NARROW_FROM else "narrow"
    if lean < CENTRED_BELOW + chance:
        verdict = "centred"
    return float(np.linalg.norm(mean)), raw, centred, verdict


def _pair_scores(directions: Floats) -> PairScores:
    """The rows are in random order, so neighbours in small groups make random pairs."""
    size = min(len(directions), _PAIR_GROUP)
    groups = directions[: len(directions) // size * size].reshape(-1, size, directions.shape[1])
    first, second = np.triu_indices(size, 1)
    cosines = np.clip((groups @ groups.transpose(0, 2, 1))[:, first, second].ravel(), -1, 1)
    counts, _ = np.histogram(cosines, HISTOGRAM_BINS, (-1, 1))
    return PairScores(
        mean=float(cosines.mean()),
        spread=float(cosines.std()),
        low=float(cosines.min()),
        high=float(cosines.max()),
        cutoff=float(np.quantile(cosines, 0.99)),
        histogram=tuple((counts / len(cosines)).tolist()),
    )


def _spectrum(directions: Floats) -> tuple[float, ...]:
    residuals = directions - directions.mean(0)
    if residuals.shape[1] > _WIDEST_SPECTRUM:
        # The transpose has the same spectrum, and fewer rows make it a small problem.
        residuals = residuals[:_WIDEST_SPECTRUM].T
    variances = np.maximum(np.linalg.eigvalsh(second_moment(residuals))[::-1], 0)
    return tuple((variances / max(variances.sum(), 1e-300)).tolist())


def _by_block(sample: Floats, blocks: Sequence[Block | int]) -> tuple[BlockDiagnosis, ...]:
    given = [block if isinstance(block, Block) else Block(block) for block in blocks]
    found: list[BlockDiagnosis] = []
    for block, part in zip(given, block_columns(given, sample.shape[1]), strict=True):
        name = block.name or f"block {len(found) + 1}"
        length, raw, centred, verdict = _measure(_directions(sample[:, part], name))
        figures = (length, raw, centred, verdict, verdict != "centred")
        found.append(BlockDiagnosis(name, part.start, block.width, *figures))
    return tuple(found)


def _advice(verdict: Verdict, raw: PairScores, centred: PairScores) -> str:
    if verdict == "centred":
        return (
            f"These vectors are already centred: random pairs score {raw.mean:z.2f} on average. "
            "Centring will not help, though 1-bit codes can still save memory."
        )
    if raw.low > 0.9999:
        return (
            "These vectors all point the same way, so no score can tell them apart. "
            "Check the step that made them."
        )
    after = f"Centred, they score {centred.mean:z.2f} ± {centred.spread:.2f}."
    if verdict == "mild":
        return (
            f"These vectors lean one way a little: random pairs score {raw.mean:z.2f} ± "
            f"{raw.spread:.2f}. {after} Scores already discriminate, so keep the original ones; "
            "centring helps 1-bit codes a little."
        )
    return (
        f"These vectors sit in a narrow band: even random pairs score {raw.mean:z.2f} ± "
        f"{raw.spread:.2f}, so thresholds are hard to set and plain sign bits lose much of the "
        f"ranking. {after} Centre the codes, and consider centred scores if you use a threshold."
    )


def _block_advice(blocks: Sequence[BlockDiagnosis]) -> str:
    leaning = ", ".join(block.name for block in blocks if block.centre)
    even = ", ".join(block.name for block in blocks if not block.centre)
    if not leaning:
        return "Every block is already centred, so centring will not help."
    return f"Centre {leaning}." + (f" Leave alone what is already centred: {even}." if even else "")
