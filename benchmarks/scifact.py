"""Plain and centred sign bits, and the other codecs, on SciFact chunks with any embedding model.

python -m benchmarks.scifact SCIFACT_FOLDER [MODEL ...]
"""

import argparse

import numpy as np

import meanbit
from benchmarks.common import Dataset, table
from benchmarks.scifact_data import CACHE, embed_scifact
from meanbit.core.arrays.exact import recall, top_k

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
CODES = {
    "`binary`": {"codec": "binary"},
    "`binary-centred`": {"codec": "binary-centred"},
    "`rotated`, random": {"codec": "rotated", "rotation": "random"},
    "`rotated`, ITQ": {"codec": "rotated", "rotation": "itq"},
    "`allocated`": {"codec": "allocated"},
}
CANDIDATES = 40


def measure(chunks, claims):
    """A row for each codec. The fits see half of the chunks and none of the claims."""
    exact = claims @ chunks.T
    truth = top_k(exact, 10)
    sample = Dataset("scifact", chunks, claims).sample
    for name, options in CODES.items():
        space = meanbit.fit(sample, scores="original", **options)
        rough = space.score_codes(claims, space.encode(chunks))
        found, error = top_k(rough, 10), np.abs(rough - exact)
        figures = [
            recall(truth, found),
            (found[:, 0] == truth[:, 0]).mean(),
            error.mean(),
            np.take_along_axis(error, found, 1).mean(),
        ]
        for rescore in ("int8", "float32"):
            index = meanbit.Index(space, rescore=rescore)
            index.add(chunks)
            figures.append(recall(truth, index.search(claims, 10, candidates=CANDIDATES)[1]))
        yield name, space.code_bytes, *(f"{figure:.3f}" for figure in figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="SciFact in BEIR layout")
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--prefixes", nargs=2, metavar=("CHUNK", "CLAIM"))
    parser.add_argument("--cache", default=CACHE)
    options = parser.parse_args()
    for model in options.models:
        chunks, claims = embed_scifact(options.folder, model, options.cache, options.prefixes)
        length = np.linalg.norm(chunks.mean(0))
        print(f"\n{model}: {len(chunks):,} chunks, {len(claims)} claims, mean {length:.2f}\n")
        alone = ["Recall@10", "Top-1", "Score error, all pairs", "Score error, hits"]
        table(["Codec", "Bytes", *alone, "int8 rescoring", "float32"], measure(chunks, claims))


if __name__ == "__main__":
    main()
