"""Where a source's targets lie, when their state is out of its sight in another folder.

Each signpost is a file in SOURCE.meanbit-targets, beside the source and never in it. Where that
place is read-only, it goes to the user's own folder for state.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from meanbit.core.errors import InputError
from meanbit.core.storage import write_atomically

SUFFIX = ".meanbit-targets"


def post(source: Path, target: Path, collection: str = "") -> bool:
    """False if it can be written nowhere."""
    ways = json.dumps([os.path.relpath(target, source.parent), str(target)]).encode()
    for folder in _folders(source):
        sign = folder / f"{_digest(collection.encode())}-{_digest(ways)}.json"
        with suppress(OSError):
            if not sign.exists():
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(sign, ways)
            return True
    return False


def follow(source: Path, is_target: Callable[[Path], bool], collection: str = "") -> list[Path]:
    """The targets that are still there, even if they have moved with the source."""
    targets = set()
    folders = filter(os.path.isdir, _folders(source))
    for sign in (
        s for each in folders for s in each.glob(f"{_digest(collection.encode())}-*.json")
    ):
        try:
            ways = [(source.parent / way).resolve() for way in json.loads(sign.read_bytes())]
            targets.update([way for way in ways if is_target(way)][:1])
        except (OSError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"{sign} names a target of {source}, and cannot be followed ({error}). "
                "Delete that file if the target is no longer in use"
            ) from error
    return sorted(targets - {source})


def _folders(source: Path) -> tuple[Path, Path]:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return source.with_name(source.name + SUFFIX), state / "meanbit" / _digest(bytes(source))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
