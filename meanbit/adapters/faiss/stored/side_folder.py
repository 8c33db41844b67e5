"""The folder TARGET.meanbit, which holds small files beside a target."""

from pathlib import Path

from meanbit.adapters.contract import Notes
from meanbit.adapters.keyvalue import FolderKeyValue

_SUFFIX = ".meanbit"


def side_folder(target: Path) -> Path:
    return target.with_name(target.name + _SUFFIX)


def resolved(name: str | Path) -> Path:
    return Path(name).expanduser().resolve()


class SideNotes(Notes):
    def __init__(self, source: Path | None) -> None:
        self._source = source

    def of(self, to: str) -> FolderKeyValue:
        return FolderKeyValue(side_folder(resolved(to)), ".note")

    def targets(self, near: str = "") -> list[str]:
        folders = {Path.cwd(), self._source.parent if self._source else Path.cwd()}
        looked = [Path(near).parent] if Path(near).is_absolute() else folders
        sides = {note.parent for folder in looked for note in folder.glob(f"*{_SUFFIX}/*.note")}
        return sorted(str(side).removesuffix(_SUFFIX) for side in sides)
