"""Where a framework keeps its documents, beside an upgraded index that it has saved.

A migration moves only vectors. Writing them under those documents would pair the two wrongly.
"""

import json
import os
from pathlib import Path

from meanbit.core.storage import parsing, write_atomically

INDEX_SUFFIX = ".upgraded"
LANGCHAIN, LLAMAINDEX = ".documents.json", ".nodes"
_REPLACES = ".replaces"


def documents_of(index: Path) -> Path | None:
    suffixes = (LANGCHAIN, LLAMAINDEX) if index.suffix == INDEX_SUFFIX else ()
    return next(filter(Path.exists, map(index.with_suffix, suffixes)), None)


def replaced_by(index: Path) -> list[Path]:
    """The indexes that this one took over from by refits, oldest first."""
    if not (record := index.with_suffix(_REPLACES)).exists():
        return []
    with parsing("list of replaced indexes"):
        return [(index.parent / name).resolve() for name in json.loads(record.read_bytes())]


def hand_over(source: Path, target: Path) -> str | None:
    """After a refit, give the target its source's documents, and say how to load the two."""
    documents = documents_of(source)
    if documents is None or target.suffix != INDEX_SUFFIX:
        return None
    # Relative, so that the folder can be moved.
    names = [os.path.relpath(each, target.parent) for each in (*replaced_by(source), source)]
    write_atomically(target.with_suffix(_REPLACES), json.dumps(names).encode())
    suffix = documents.name.removeprefix(source.stem)
    write_atomically(target.with_suffix(suffix), documents.read_bytes(), once=True)
    if suffix == LANGCHAIN:
        return f"FAISS.load_local({str(target.parent)!r}, model, index_name={target.stem!r})"
    return f"FaissVectorStore.from_persist_path({str(target)!r})"
