"""An index is pickled as the files of a save, or as their path."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from meanbit.core.errors import InputError
from meanbit.core.index.saves import SavePlace, Saves

_NAME = "index"


def reduced(index: Any, save: Callable[..., None], load: Callable[..., Any]) -> tuple[Any, ...]:
    """A value for `__reduce__`."""
    twin, saves = deepcopy(index), Saves()  # Saving would tie the index to the temporary folder.
    saves.inherit(twin.saves)
    with TemporaryDirectory() as folder:
        save(twin, Path(folder, _NAME))
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in Path(folder).rglob("*")
            if file.is_file()
        }
    return restored, (load, files, saves)


def reopened(load: Callable[..., Any], place: SavePlace, version: Any, threads: int | None) -> Any:
    index = load(place.path, threads)
    # A shared disk may give the file another inode on each machine.
    if (now := place.version()) is None or now[1:] != version[1:]:
        raise InputError(
            f"{place.path} was saved again after this index was pickled. Use Index.load"
        )
    return index


def restored(load: Callable[..., Any], files: dict[str, bytes], saves: Saves) -> Any:
    with TemporaryDirectory() as folder:  # A mapping keeps its file once the name has gone.
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        index = load(Path(folder, _NAME))
    index.saves.inherit(saves)
    return index
