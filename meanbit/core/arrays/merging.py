"""One answer from the answers of several shards."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from meanbit.core.checks import Floats, Ids, check_k
from meanbit.core.errors import InputError


def merge_hits(results: Iterable[tuple[ArrayLike, ArrayLike]], k: int = 10) -> tuple[Floats, Ids]:
    """The (queries, k) best scores and ids of several `Index.search` results for the same queries.

    An id that several shards return counts once. Short rows end in -inf and -1. Under centred
    scores, the shards must share one Space.
    """
    k = check_k(k)
    pairs = [(np.asarray(scores, np.float32), np.asarray(ids, np.int64)) for scores, ids in results]
    shapes = [(scores.shape, ids.shape) for scores, ids in pairs]
    if not pairs or any(len(a) != 2 or a != b or a[0] != shapes[0][0][0] for a, b in shapes):
        raise InputError(f"give each shard's (scores, ids) for the same queries, not {shapes}")
    pairs.append((np.zeros((shapes[0][0][0], k), np.float32), np.full((shapes[0][0][0], k), -1)))
    scores, ids = map(np.hstack, zip(*pairs, strict=True))
    rows, by_id = np.arange(len(ids))[:, None], np.lexsort((-scores, ids))
    scores, ids = scores[rows, by_id], ids[rows, by_id]
    spare = (ids < 0) | (np.diff(ids, prepend=-1) == 0)
    scores[spare], ids[spare] = -np.inf, -1
    best = np.argsort(-scores, kind="stable")[:, :k]
    return scores[rows, best], ids[rows, best]
