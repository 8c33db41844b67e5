"""Write this version's stores beside the older ones: `python tests/core/stores/write.py`.

A released store is never written again: it proves that users' data still opens.
"""

from pathlib import Path

import numpy as np

import meanbit
from meanbit.core.space.format import VERSION

# name: rows, dimension, rescore, fit's settings
# Version 2 adds only `gauges`, `shell` and `shortlist_share`, which this one kind has all of.
KINDS = {
    "rotated": (300, 24, "float32", {"codec": "rotated", "metric": "euclid"}),
}

for name, (count, dim, rescore, settings) in KINDS.items():
    folder = Path(__file__).with_name(f"v{VERSION}-{name}")
    if folder.exists():
        continue
    drawn = np.random.default_rng(0).normal(0, 1, (count + 60, dim))
    drawn[:, 0] = 300 * np.sign(drawn[:, 0])
    rows, queries = np.split(drawn, [count])
    space = meanbit.fit(rows, queries=queries, scores="original", **settings)
    index = meanbit.Index(space, rescore)
    index.add(rows, 7 * np.arange(count)[::-1])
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
