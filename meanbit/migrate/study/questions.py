"""Queries as text: reading them, embedding them, and checking that the model is the store's."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from meanbit.adapters.contract import Collection
from meanbit.adapters.contract.portable import NODE
from meanbit.adapters.files.questions import read_questions
from meanbit.core.arrays.exact import unit
from meanbit.core.checks import Floats, as_vectors, slices
from meanbit.core.errors import InputError, require

Embed = Callable[[list[str]], Any]

MOST_QUESTIONS = 100_000
_CHECKED, _A_CALL = 8, 96
# The least usual cosine of a stored vector with its text's. A function may add a query's prefix.
_SAME_MODEL, _SAME_FUNCTION = 0.85, 0.6
# For families whose files do not state them: the prefixes of a document, and of a query.
_PREFIXES = {
    r"\be5-(small|base|large)(?!.*instruct)": ("passage: ", "query: "),
    r"\bbge-\w+-en|mxbai-embed": ("", "Represent this sentence for searching relevant passages: "),
    r"nomic-embed-text": ("search_document: ", "search_query: "),
}


def as_queries(queries: Any, model: str | None, embed: str | Embed | None) -> Any:
    """`queries` as they are, or as `Questions` if there is something to embed them with."""
    if model is None and embed is None:
        return queries
    if queries is None or (model is not None and embed is not None):
        raise InputError("give --queries with a file of questions, and one of --model and --embed")
    return Questions(queries, model, embed)


class Questions:
    """They are embedded once, on first use."""

    def __init__(self, given: Any, model: str | None, embed: str | Embed | None) -> None:
        is_file = isinstance(given, str | os.PathLike)
        texts: list[str] = [] if is_file else list(given)
        self.ids, self._texts = read_questions(Path(given)) if is_file else (None, texts)
        if not 0 < len(self._texts) <= MOST_QUESTIONS or {*map(type, self._texts)} != {str}:
            raise InputError(f"give from 1 to {MOST_QUESTIONS:,} questions, each as a text")
        self._model = model
        self._embed = _imported(embed) if isinstance(embed, str) else embed
        self._vectors: Floats | None = None
        self.flags: dict[str, object] = {}
        """What a printed command needs to ask the same."""
        if is_file and not callable(embed):
            self.flags = {"queries": os.fsdecode(given), "model": model, "embed": embed}

    def vectors(self, collection: Collection) -> Floats:
        if self._vectors is None:
            embed, prefixes = (self._embed, ("", "")) if self._embed else _loaded(str(self._model))

            def embedded(texts: list[str]) -> Floats:
                parts = [np.asarray(embed(texts[part])) for part in slices(len(texts), _A_CALL)]
                rows = as_vectors(np.concatenate(parts), collection.dim, name="the embeddings")
                if len(rows) != len(texts):
                    raise InputError(
                        f"{len(texts)} texts gave {len(rows)} vectors. Return one for each"
                    )
                return rows

            prefix = self._query_prefix(collection, embedded, *prefixes)
            self._vectors = embedded([prefix + text for text in self._texts])
        return self._vectors

    def _query_prefix(
        self,
        collection: Collection,
        embed: Callable[[list[str]], Floats],
        document: str,
        query: str,
    ) -> str:
        batch = collection.scan(None, _CHECKED)[0].with_vectors()
        texts = [next(_texts_in(extras), "") for extras in batch.extras or ()]
        if not (rows := [row for row, text in enumerate(texts) if text.strip()]):
            return query
        stored = unit(batch.vectors[rows])
        likeness = {
            prefix: np.median((unit(embed([prefix + texts[row] for row in rows])) * stored).sum(1))
            for prefix in dict.fromkeys([document, ""])
        }
        used = max(likeness, key=likeness.__getitem__)
        if likeness[used] < (_SAME_FUNCTION if self._embed else _SAME_MODEL):
            raise InputError(
                f"{self._model or 'this function'} did not make the vectors of {collection.name}: "
                f"its own for their texts have a cosine of only {likeness[used]:.2f} with them. "
                "Give the application's own model, or its queries as vectors"
            )
        # An application that leaves out one prefix leaves out the other.
        return query if used == document else ""


def _texts_in(extras: dict[str, Any]) -> Iterator[str]:
    """What the frameworks embed."""
    payload = extras.get("payload") or {}
    texts = extras.get("document"), payload.get("page_content"), payload.get("text")
    with suppress(KeyError, TypeError, ValueError):
        node = json.loads(payload[NODE])
        hidden = node.get("excluded_embed_metadata_keys", ())
        about = "\n".join(f"{k}: {v}" for k, v in node["metadata"].items() if k not in hidden)
        yield f"{about}\n\n{node.get('text') or texts[0] or ''}".strip()
    yield from (text for text in texts if isinstance(text, str))


def _imported(name: str) -> Embed:
    module, _, function = name.partition(":")
    sys.path.append(os.getcwd())  # As `python -m` would find it.
    try:
        found = reduce(getattr, function.split("."), importlib.import_module(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--embed {name}: {error}. Give MODULE:FUNCTION") from error
    finally:
        sys.path.remove(os.getcwd())
    if not callable(found):
        raise InputError(f"--embed {name} is not a function. Name one that takes a list of texts")
    return found


def _loaded(name: str) -> tuple[Embed, tuple[str, str]]:
    library = require("sentence_transformers", extra="models")
    try:
        model = library.SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the model {name} ({type(error).__name__}). Check the name, or use --embed"
        ) from error
    known = (pair for family, pair in _PREFIXES.items() if re.search(family, name, re.IGNORECASE))
    stated = (
        model.prompts.get("document") or model.prompts.get("passage"),
        model.prompts.get("query"),
    )
    document, query = (
        own or usual for own, usual in zip(stated, next(known, ("", "")), strict=True)
    )
    return lambda texts: model.encode(texts, prompt=""), (document, query)
