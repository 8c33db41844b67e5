"""Where a source's targets lie, when their state is out of its sight in another folder.

Each signpost is a file in SOURCE.meanbit-targets, beside the source and never in it.
"""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from meanbit.core.errors import InputError
from meanbit.core.storage import write_atomically

SUFFIX = ".meanbit-targets"


def post(source: Path, target: Path, collection: str = "") -> bool:
    """False if nothing can be written beside the source."""
    try:
        ways = json.dumps([os.path.relpath(target, source.parent), str(target)]).encode()
        sign = _folder(source) / f"{_digest(collection.encode())}-{_digest(ways)}.json"
        if not sign.exists():
            sign.parent.mkdir(exist_ok=True)
            write_atomically(sign, ways)
    except (OSError, ValueError):
        return False
    return True


def follow(source: Path, is_target: Callable[[Path], bool], collection: str = "") -> list[Path]:
    """The targets that are still there, even if they have moved with the source."""
    targets = set()
    signs = _folder(source).glob(f"{_digest(collection.encode())}-*.json")
    for sign in signs if os.path.isdir(_folder(source)) else ():
        try:
            ways = [(source.parent / way).resolve() for way in json.loads(sign.read_bytes())]
            targets.update([way for way in ways if is_target(way)][:1])
        except (OSError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"{sign} names a target of {source}, and cannot be followed ({error}). "
                "Delete that file if the target is no longer in use"
            ) from error
    return sorted(targets - {source})


def _folder(source: Path) -> Path:
    return source.with_name(source.name + SUFFIX)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
