"""Write this version's stores beside the older ones: `python tests/core/stores/write.py`.

A released store is never written again: it proves that users' data still opens.
"""

from pathlib import Path

import numpy as np

import meanbit
from meanbit.core.index.format import VERSION

BLOCKS = [meanbit.Block(16), meanbit.Block(8, centre=False, weight=0.5)]
# name: rows, dimension, rescore, fit's settings
KINDS = {
    "allocated": (200, 24, "float32", {"code_bytes": 8}),
    "partitioned": (8200, 6, "int8", {"metric": "euclid"}),
    "codes-only": (200, 24, None, {"code_bytes": 12}),
    "binary": (200, 24, "float32", {"codec": "binary", "metric": "dot"}),
    "binary-centred": (200, 24, "float16", {"codec": "binary-centred"}),
    "rotated": (200, 24, "float32", {"codec": "rotated", "metric": "euclid"}),
    "blocks": (200, 24, "float32", {"scores": "centred", "blocks": BLOCKS}),
    "projected": (200, 24, "float32", {"projection": meanbit.Projection("pca", 16)}),
}

for name, (count, dim, rescore, settings) in KINDS.items():
    folder = Path(__file__).with_name(f"v{VERSION}-{name}")
    if folder.exists():
        continue
    rows, queries = np.split(np.random.default_rng(0).normal(1, 1, (count + 60, dim)), [count])
    space = meanbit.fit(rows[:150], queries=queries, **{"scores": "original", **settings})
    index = meanbit.Index(space, rescore)
    index.add(rows, None if count > 200 else 7 * np.arange(count)[::-1])
    if count > 200:
        index.tune(0.9, queries)
    index.save(folder)
    (folder / ".save.lock").unlink(missing_ok=True)
    space.save(folder / "space")
    scores, ids = index.search(queries[:8], 3)
    np.savez(
        folder / "expected.npz",
        queries=queries[:8],
        scores=scores,
        ids=ids,
        codes=space.encode(queries[:8]),
        fingerprint=space.fingerprint,
    )
