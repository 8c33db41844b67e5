"""Carry a threshold over to centred scores, and find one that keeps unrelated pairs out."""

import numpy as np

import meanbit

# Embeddings with a strong common component: every pair scores about 0.8.
rows = np.random.default_rng(0).standard_normal((3200, 64)) + 2
documents, queries = rows[:3000], rows[3000:]
space = meanbit.fit(documents, scores="centred", codec=None, queries=queries)

moved = meanbit.translate_threshold(space, 0.86, documents, queries)
print(f"0.86 becomes {moved.new:.3f}: {moved.old_hits} hits before, {moved.new_hits} after")
print(f"{moved.overlap:.0%} of the hits are the same")

cutoff = meanbit.unrelated_threshold(space, documents, share=0.01, queries=queries)
print(f"1% of random pairs score {cutoff:.3f} or more")
