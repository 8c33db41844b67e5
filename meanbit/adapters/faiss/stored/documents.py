"""What a framework keeps beside an upgraded index that it has saved.

A migration moves only vectors. Writing them under the documents would pair the two wrongly.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import msgspec

from meanbit.core.storage import parsing, write_atomically

INDEX_SUFFIX = ".upgraded"
LANGCHAIN, LLAMAINDEX = ".documents.json", ".nodes"
ID_MAP = "id_map.json"
_REPLACES, _SEEN = ".replaces", ".seen"

Marks = dict[str, Any]
"""For each file of a plain store: its size, its time and its SHA-256."""


def beside(index: Path, suffix: str) -> Path:
    return index.parent / (index.name.removesuffix(INDEX_SUFFIX) + suffix)


def _suffix_of(index: Path) -> str | None:
    return next((each for each in (LANGCHAIN, LLAMAINDEX) if beside(index, each).exists()), None)


def documents_of(index: Path) -> Path | None:
    return beside(index, suffix) if (suffix := _suffix_of(index)) else None


def replaced_by(index: Path) -> list[Path]:
    """The indexes that this one took over from by refits, oldest first."""
    if not (record := beside(index, _REPLACES)).exists():
        return []
    with parsing("list of replaced indexes"):
        return [(index.parent / name).resolve() for name in json.loads(record.read_bytes())]


def first_index(index: Path) -> Path:
    return [*replaced_by(index), index][0]


def hand_over(source: Path, target: Path) -> str | None:
    """After a refit, give the target its source's documents, and say how to load the two."""
    if (suffix := _suffix_of(source)) is None:
        return None
    # Relative, so that the folder can be moved.
    names = [os.path.relpath(each, target.parent) for each in (*replaced_by(source), source)]
    write_atomically(beside(target, _REPLACES), json.dumps(names).encode())
    write_atomically(beside(target, suffix), beside(source, suffix).read_bytes(), once=True)
    if suffix == LANGCHAIN:
        name = beside(target, "").name
        return f"FAISS.load_local({str(target.parent)!r}, model, index_name={name!r})"
    return f"FaissVectorStore.from_persist_path({str(target)!r})"


def marks_of(source: Path, suffix: str, known: Marks | None = None) -> Marks:
    """A file is read only if its size or time is not the known one."""
    marks = {}
    labels = source.with_suffix(".pkl") if suffix == LANGCHAIN else source.with_name(ID_MAP)
    for file in filter(Path.is_file, (source, labels)):
        about, mark = file.stat(), (known or {}).get(file.name, [])
        if mark[:2] != (version := [about.st_size, about.st_mtime_ns]):
            with file.open("rb") as content:
                mark = [*version, hashlib.file_digest(content, "sha256").hexdigest()]
        marks[file.name] = mark
    return marks


def unchanged(now: Marks, before: Marks | None) -> bool:
    """A plain store that was copied or deleted has nothing new."""
    return before is not None and all(mark[2:] == before.get(n, [])[2:] for n, mark in now.items())


def _seen_file(index: Path) -> Path:
    first = first_index(index)
    return first.with_name(first.name + _SEEN)


def read_seen(index: Path) -> Marks | None:
    """The plain store that the saved documents took over from."""
    if not (file := _seen_file(index)).exists():
        return None
    with parsing(file.name):
        return msgspec.convert(json.loads(file.read_bytes()), dict[str, list[int | str]])


def write_seen(index: Path, marks: Marks) -> None:
    if (file := _seen_file(index)).parent.exists() and marks != read_seen(index):
        write_atomically(file, json.dumps(marks).encode())


def accept_source(source: Path, target: Path) -> None:
    """Let the target be loaded although its plain source has changed."""
    if (suffix := _suffix_of(target)) and not replaced_by(target):
        write_seen(target, marks_of(source, suffix))
