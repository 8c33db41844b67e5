"""Open an embedded store's folder without harming it.

Chroma writes to every folder that it opens, rewrites older formats, and is unsafe across
processes. So a folder is opened itself only to write; otherwise a private copy is.
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import chromadb
from chromadb.api.client import Client
from chromadb.config import Settings

from meanbit.adapters.chroma._internals import DATABASE, connect, running_systems, stored_format
from meanbit.adapters.chroma.stored.vector_folders import ROOT, locked
from meanbit.core.errors import InputError


def is_store(folder: Path) -> bool:
    return (folder / DATABASE).is_file()


def open_folder(folder: Path, cleanup: ExitStack) -> Any:
    """A client on the folder itself, which is created if need be."""
    if system := _running_system(folder):
        client: Any = Client.from_system(system)
    else:
        settings = Settings(anonymized_telemetry=False)
        try:
            client = chromadb.PersistentClient(folder, settings)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            # The engine's panics are not Exceptions, and it keeps a system that failed to start.
            running_systems().pop(str(folder), None)
            raise InputError(f"Chroma cannot open this store: {error}") from error
    cleanup.callback(client.close)
    return client


def open_to_read(folder: Path, cleanup: ExitStack) -> Any:
    if _running_system(folder):
        return open_folder(folder, cleanup)
    scratch = cleanup.enter_context(
        tempfile.TemporaryDirectory(prefix="meanbit-", ignore_cleanup_errors=True)
    )
    copy_store(folder, Path(scratch) / "copy")
    return open_folder(Path(scratch) / "copy", cleanup)


def obstacle(folder: Path) -> str | None:
    """Why this process must not write to the folder, if it must not."""
    if not is_store(folder):
        return None
    if users := other_users(folder):
        return (
            f"process {users[0]} has {folder} open, and an embedded Chroma store is unsafe across "
            "processes. Stop it, give its URL if it is a server, or use `to=chroma:NEW_FOLDER`"
        )
    if _running_system(folder):
        return None
    if _is_older(folder):
        return (
            f"{folder} was written by an older Chroma, which could not read it once this one had "
            "written to it. Copy the collection to a new folder with `to=chroma:NEW_FOLDER`"
        )
    if not (os.access(folder, os.W_OK) and os.access(folder / DATABASE, os.W_OK)):
        return f"{folder} is read-only. Use `to=chroma:NEW_FOLDER`"
    return None


def is_unused(folder: Path) -> bool:
    return other_users(folder) == [] and not _running_system(folder)


def other_users(folder: Path) -> list[int] | None:
    """The other processes that visibly have the store open. None if this system cannot say."""
    if not Path("/proc/self/fd").is_dir():
        return None
    database, users = str((folder / DATABASE).resolve()), []
    for process in os.listdir("/proc"):
        if process.isdigit() and int(process) != os.getpid() and _has_open(process, database):
            users.append(int(process))
    return users


def _has_open(process: str, path: str) -> bool:
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{process}/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/{process}/fd/{descriptor}") == path:
                    return True
    return False


def copy_store(folder: Path, to: Path) -> None:
    """Copy Chroma's files and ours as of one moment, even while another process writes."""
    with ExitStack() as locks:
        for vectors in sorted(folder.glob(f"{ROOT}/*/")):
            with suppress(FileNotFoundError):
                locks.enter_context(locked(vectors))
        _copy_files(folder, to)


def _copy_files(folder: Path, to: Path) -> None:
    size = sum(size for size, _ in _files(folder).values())
    if size > shutil.disk_usage(to.parent).free:
        raise InputError(
            f"reading {folder} takes a copy of {size / 1e6:,.0f} MB, and {to.parent} has no room "
            "for it. Point TMPDIR at a larger disk, or serve the folder with `chroma run`"
        )
    for _ in range(5):
        shutil.rmtree(to, ignore_errors=True)
        before, live = _files(folder), bool(other_users(folder))
        # The index files change seldom; SQLite can copy its own file consistently under a writer.
        watched = [path for path in before if not (live and path.name.startswith(DATABASE))]
        to.mkdir()
        with suppress(FileNotFoundError):
            for path in watched:
                (to / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / path, to / path)
        if live:
            source, copy = connect(folder, "mode=ro"), sqlite3.connect(to / DATABASE)
            with closing(source), closing(copy):
                source.backup(copy)
        after = _files(folder)
        if all(after.get(path) == before[path] for path in watched):
            return
    raise InputError(f"{folder} changes too fast to be read. Pause the process that writes to it")


def _files(folder: Path) -> dict[Path, tuple[int, int]]:
    """Sizes and times of the database, the graphs' folders, which are named by UUID, and ours."""
    found = {}
    patterns = (f"{DATABASE}*", "????????-????-????-????-*/*", f"{ROOT}/*/*")
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            status = path.stat()
            found[path.relative_to(folder)] = status.st_size, status.st_mtime_ns
    return found


def _running_system(folder: Path) -> Any:
    """The engine that this process has on the folder, under any spelling of its path."""
    for system in list(running_systems().values()):
        settings = system.settings
        embedded = settings.is_persistent and not settings.chroma_server_host
        if embedded and Path(settings.persist_directory).resolve() == folder.resolve():
            return system
    return None


@cache
def _current_changes() -> int:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="meanbit-")))
        open_folder(folder, cleanup).close()
        return stored_format(folder)[0]


def _is_older(folder: Path) -> bool:
    try:
        changes, collections = stored_format(folder)
    except sqlite3.Error:
        # Cut off while it was being made or written: Chroma mends it, or says what is wrong.
        return False
    return collections > 0 and changes < _current_changes()
