"""A store's folder, and the lasting copy that takes a rollback's writes if it must not change."""

import re
from contextlib import ExitStack
from pathlib import Path

from meanbit.adapters.chroma.migration import folders
from meanbit.adapters.chroma.migration.access import SCHEME, Access
from meanbit.adapters.contract import Collection, Folders, Move, NotFound
from meanbit.core.errors import InputError

RESTORED = ":restored"
"""Ends the identity of a collection in such a copy."""


class ChromaFolder(Folders):
    shared = True

    def __init__(self, access: Access, path: Path) -> None:
        self._access, self._path = access, path

    def path_of(self, name: str) -> Path:
        return self._path

    def address_of(self, path: Path) -> str:
        return f"{SCHEME}{path}"

    def is_target(self, path: Path) -> bool:
        return folders.is_store(path)

    def restore_point(self, move: Move) -> Collection | None:
        if not self._access.obstacle or folders.other_users(self._path):
            return None
        copy = restored_folder(self._access, move.source)
        if self._access.write and not copy.exists():
            partial = copy.with_name(f"{copy.name}.partial")
            folders.copy_store(self._path, partial)
            with ExitStack() as cleanup:
                folders.open_folder(partial, cleanup)
            partial.rename(copy)
        return open_restored(self._access, move.source)


def restored_folder(access: Access, identity: str) -> Path:
    identity = identity.removesuffix(RESTORED)
    if access.folder is None or not re.fullmatch(r"[0-9a-f-]{36}", identity):
        raise InputError("the migration's saved state names a restored copy that cannot exist")
    folder = access.folder.resolve()
    return folder.with_name(f"{folder.name}-restored-{identity[:8]}")


def open_restored(access: Access, identity: str) -> Collection:
    identity = identity.removesuffix(RESTORED)
    copy = Access.to(f"{SCHEME}{restored_folder(access, identity)}", write=access.write)
    access.cleanup.enter_context(copy.cleanup)
    for model in copy.models():
        if str(model.id) == identity:
            collection = copy.collection(model)
            collection.identity = identity + RESTORED
            return collection
    raise NotFound(f"{copy.address} no longer has the restored collection")
