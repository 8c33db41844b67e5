"""Write trellis_books.npy: `python -m meanbit.core.codecs.trellis_training`.

Principal coordinates are close to Gaussian, so books trained once on noise serve every corpus.
A Space stores its own scaled copy, so new books never change stored codes.

At one bit a dimension the trellis leaves 0.316 of the noise's variance, where sign bits leave
0.363; at two bits 0.084, where the best uniform steps leave 0.119. This prints those errors in dB.
"""

import numpy as np

from meanbit.core.checks import Floats
from meanbit.core.codecs.trellis import BOOKS_FILE, WIDEST, Trellis

_SEGMENTS = 200


def train(width: int, rounds: int = 600, seed: int = 0) -> tuple[Floats, float]:
    """Books for segments of `width` unit Gaussians, by Lloyd's method; and their squared error."""
    random = np.random.default_rng([width, seed])
    books = 0.6 * np.sqrt(1 - 2 ** (-8 / width)) * random.standard_normal((width, 2, 16))
    columns = np.arange(_SEGMENTS * width, dtype=np.int32)
    edges = np.arange(_SEGMENTS + 1, dtype=np.int32) * np.int32(width)
    errors = []
    for done in range(rounds):
        values = random.standard_normal((40, len(columns)), np.float32)
        chain = np.tile(books.astype(np.float32), (_SEGMENTS, 1, 1))
        nibbles, decoded = Trellis(columns, edges, chain).encode(values)
        errors.append(((values - decoded) ** 2).mean())
        chosen = np.eye(16, dtype=np.float32)[nibbles]
        uses = np.concatenate([chosen[:, :-1], chosen[:, 1:]], 2).reshape(-1, 32)
        gram = uses.T @ uses + 0.01 * np.eye(32)
        best = np.linalg.solve(gram, uses.T @ values.reshape(-1, width)).T.reshape(books.shape)
        # Overshoot to leave poor optima, then average the noise away.
        books += (1.85 if done < 0.8 * rounds else 0.15) * (best - books)
    return books.astype(np.float32), float(np.mean(errors[-rounds // 10 :]))


if __name__ == "__main__":
    best = [
        min((train(width, seed=seed) for seed in range(max(1, 16 // width))), key=lambda t: t[1])
        for width in range(1, WIDEST + 1)
    ]
    np.save(BOOKS_FILE, np.concatenate([books for books, _ in best]).astype(np.float16))
    print("error by width, dB:", [round(-10 * float(np.log10(error)), 2) for _, error in best])
