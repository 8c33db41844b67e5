"""Where a source's targets lie, when their state is out of its sight in another folder.

Each signpost is a file in SOURCE.meanbit-targets, beside the source and never in it. Where that
place is read-only, it goes to the user's own folder for state.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from meanbit.adapters.contract import Store
from meanbit.core.errors import InputError
from meanbit.core.storage import write_atomically

SUFFIX = ".meanbit-targets"


def post(store: Store, identity: str, target_store: Store, to: str) -> bool:
    """Let `follow` find the target, unless the source's store lists it. False if neither can."""
    source = store.folders and store.folders.path_of(identity)
    target = target_store.folders and target_store.folders.path_of(to)
    if not (store.folders and source and target):
        return target_store is store
    if target_store is store and source.parent == target.parent:
        return True
    ways = json.dumps([os.path.relpath(target, source.parent), str(target)]).encode()
    for folder in _folders(source):
        sign = folder / f"{_prefix(store, identity)}-{_digest(ways)}.json"
        with suppress(OSError):
            if not sign.exists():
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(sign, ways)
            return True
    return False


def follow(store: Store, identity: str) -> list[str]:
    """The addresses of the targets that are still there, even if they moved with the source."""
    if not (store.folders and (source := store.folders.path_of(identity))):
        return []
    targets = set()
    folders = filter(os.path.isdir, _folders(source))
    for sign in (s for each in folders for s in each.glob(f"{_prefix(store, identity)}-*.json")):
        try:
            ways = [(source.parent / way).resolve() for way in json.loads(sign.read_bytes())]
            targets.update([way for way in ways if store.folders.is_target(way)][:1])
        except (OSError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"{sign} names a target of {source}, and cannot be followed ({error}). "
                "Delete that file if the target is no longer in use"
            ) from error
    return [store.folders.address_of(target) for target in sorted(targets - {source})]


def _folders(source: Path) -> tuple[Path, Path]:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return source.with_name(source.name + SUFFIX), state / "meanbit" / _digest(bytes(source))


def _prefix(store: Store, identity: str) -> str:
    return _digest(identity.encode() if store.folders and store.folders.shared else b"")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
