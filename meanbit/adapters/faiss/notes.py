"""Small files kept beside a target, in the folder TARGET.meanbit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from meanbit.core.storage import write_atomically

SIDE_SUFFIX = ".meanbit"


def side_folder(target: Path) -> Path:
    return target.with_name(target.name + SIDE_SUFFIX)


def _note(target: Path, key: str) -> Path:
    return side_folder(target) / f"{key}.note"


def read_notes(target: Path, keys: Sequence[str]) -> dict[str, str]:
    notes = {}
    for key in keys:
        with suppress(FileNotFoundError, NotADirectoryError):
            notes[key] = _note(target, key).read_text("ascii", errors="replace")
    return notes


def write_notes(target: Path, notes: Mapping[str, str], *, replace: bool) -> None:
    side_folder(target).mkdir(parents=True, exist_ok=True)
    for key, text in notes.items():
        write_atomically(_note(target, key), text.encode("ascii"), once=not replace)


def delete_notes(target: Path, keys: Sequence[str]) -> None:
    for key in keys:
        _note(target, key).unlink(missing_ok=True)
    with suppress(OSError):
        side_folder(target).rmdir()  # only if empty


def noted_in(folder: Path) -> list[Path]:
    """The targets in this folder that have notes."""
    sides = {note.parent for note in folder.glob(f"*{SIDE_SUFFIX}/*.note")}
    return sorted(side.with_name(side.name.removesuffix(SIDE_SUFFIX)) for side in sides)
