"""The store contract for edge shards, which have no aliases and do nothing in the background."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from meanbit.adapters.contract import Application, Collection, Folders, Move, Removal, Store
from meanbit.adapters.qdrant.edge.client import EdgeClient
from meanbit.adapters.qdrant.edge.folder import ShardFolder
from meanbit.adapters.qdrant.edge.shard import WrappedShard
from meanbit.adapters.qdrant.migration.connection import Connection
from meanbit.adapters.qdrant.migration.store import QdrantStore, check_name
from meanbit.core.errors import InputError


class EdgeStore(QdrantStore):
    scheme = "edge"
    pause = "Close the shard in the application, and load the other one afterwards."

    def __init__(self, engine: EdgeClient, shard: str | None, close: Callable[[], None]) -> None:
        folder = engine.root / (shard or "")
        alone = close == engine.close
        super().__init__(_EdgeConnection(engine, f"edge:{folder}", close, folder, shard, alone))
        self.aliases, self.folders = None, _ShardFolders(engine.root)
        self.removal = _ShardRemoval(engine)

    @classmethod
    def at(cls, folder: Path) -> Self:
        """A shard, or a folder of them."""
        if (folder / "segments").is_dir():
            return cls.of_shard(folder)
        engine = EdgeClient(folder)
        if not engine.get_collections().collections:
            raise InputError(
                f"{folder} is neither an edge shard nor a folder of them. Check the path"
            )
        return cls(engine, None, engine.close)

    @classmethod
    def of(cls, shard: WrappedShard) -> Self:
        """Closing it leaves the user's shard open, and makes their wrapper look afresh."""

        def release() -> None:
            shard._engine.close(keep=shard._name)
            shard._context.forget()

        return cls(shard._engine, shard._name, release)

    @classmethod
    def of_shard(cls, folder: Path) -> Self:
        """The shard need not exist yet."""
        engine = EdgeClient(folder.parent)
        return cls(engine, folder.name, engine.close)

    def exists(self, name: str) -> bool:
        return bool(self.client.folder(name).is_taken)

    def application(self, collection: Collection) -> Application | None:
        if not self.connection.is_ours_alone:
            return None
        path, using = self.client.root / collection.identity, collection.vector
        program = (
            f"import qdrant_edge as qe\nshard = qe.EdgeShard.load({str(path)!r})\n"
            + f"from meanbit.adapters.qdrant import wrap\nshard = wrap(shard, {str(path)!r})\n"
            * bool(collection.space)
            + f"nearest = lambda q: qe.Query.Nearest(q.tolist(), {using!r})\n"
            + "search = lambda q: shard.query(qe.QueryRequest(10, query=nearest(q)))"
        )
        return Application(program, [path])

    def line_to_change(self, move: Move) -> str:
        path = str(self.client.root / move.target)
        return f"shard = meanbit.adapters.qdrant.wrap(EdgeShard.load({path!r}), {path!r})"

    def destination(self, to: str, *, write: bool) -> tuple[Store, str]:
        if not (to.startswith("edge:") or os.sep in to):
            return super().destination(to, write=write)
        folder = Path(to.removeprefix("edge:")).expanduser().resolve()
        check_name(folder.name)
        if any((parent / "segments").is_dir() for parent in folder.parents):
            raise InputError(f"{folder} is inside an edge shard. Give as `to` a folder beside it")
        return self if folder.parent == self.client.root else self.of_shard(folder), folder.name

    def switch(self, move: Move) -> list[str]:
        if move.in_place:
            return self._settled(move, super().switch(move))
        path = str(self.client.root / move.target)
        return [f"Load the new shard: wrap(EdgeShard.load({path!r}), {path!r})"]

    def switch_back(self, move: Move) -> list[str]:
        if move.in_place:
            return self._settled(move, super().switch_back(move))
        return [f"Load the shard {move.source!r} again."]

    def _settled(self, move: Move, told: list[str]) -> list[str]:
        self.connection.flush(move.target, index=True)
        return told


class _EdgeConnection(Connection):
    @contextlib.contextmanager
    def holding_writers(self, name: str) -> Iterator[Callable[[], bool]]:
        with self.client.folder(name).lock:
            yield lambda: True

    def flush(self, name: str, *, index: bool) -> None:
        if index:
            self.client.on_shard(name, "optimize")
        self.client.on_shard(name, "flush")


class _ShardRemoval(Removal):
    """A source shard is the user's folder, and stays."""

    def __init__(self, engine: EdgeClient) -> None:
        self._engine = engine

    def describe(self, identity: str, *, is_target: bool) -> str | None:
        folder = self._engine.folder(identity)
        return f"the shard {folder.path}" if is_target and folder.exists else None

    def remove(self, identity: str) -> None:
        self._engine.folder(identity).remove()


class _ShardFolders(Folders):
    def __init__(self, root: Path) -> None:
        self._root = root

    def path_of(self, name: str) -> Path | None:
        return self._root / name

    def address_of(self, path: Path) -> str:
        return f"edge:{path}"

    def is_target(self, path: Path) -> bool:
        return ShardFolder(path).texts.is_dir()
