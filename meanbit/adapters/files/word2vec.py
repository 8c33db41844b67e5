"""word2vec's text: a line of two counts, then a word and its numbers on each line."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from meanbit.adapters.files import text
from meanbit.adapters.files.cells import vector_in
from meanbit.adapters.files.table import Entry, VectorTable, batched, spool
from meanbit.core.errors import InputError


def is_word2vec(path: Path) -> bool:
    first, second, *_ = *islice(text.lines(path), 2), "", ""
    counts = re.fullmatch(r"\d+ (\d+)", first.strip())
    return counts is not None and 1 < int(counts[1]) == len(second.strip(" \n").split(" ")) - 1


def read_word2vec(path: Path) -> VectorTable:
    """A word may be a quote, a comma or a number, so the rules for tables do not apply."""
    lines = enumerate(text.lines(path), start=1)
    count, dim = map(int, next(lines)[1].split())
    words = []

    def entries() -> Iterator[Entry]:
        for number, line in lines:
            if line.strip():
                word, *numbers = line.rstrip(" \n").rsplit(" ", dim)
                words.append(word)
                yield vector_in(tuple(numbers), "vector", dim, f"line {number}", set()), None

    vectors = spool(batched(entries())).vectors
    if len(vectors) != count:
        raise InputError(f"its first line counts {count:,} words, and it holds {len(vectors):,}")
    return VectorTable(vectors, np.array(words, np.dtypes.StringDType()))
