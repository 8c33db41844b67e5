"""One edge shard's folder: the shard, its settings, and the files that meanbit keeps inside it."""

import contextlib
import json
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import qdrant_edge as qe
from qdrant_client import models

from meanbit.adapters.qdrant._internals import is_locked_out
from meanbit.adapters.qdrant.edge.as_edge import HNSW_DEFAULTS, to_edge
from meanbit.adapters.qdrant.stored.schema import dense_vectors
from meanbit.core.errors import InputError, SpaceError
from meanbit.core.storage import write_atomically

_CONFIG = "edge_config.json"


class ShardFolder:
    """An edge shard has no metadata and no neighbours, so both are files in `meanbit/`."""

    def __init__(self, path: Path, shard: qe.EdgeShard | None = None) -> None:
        self.path = path
        self.texts = path / "meanbit" / "companion"
        self.lock = threading.RLock()
        """Held while the shard is used, since a change of settings replaces it."""
        self._shard, self._unshared = shard, object()
        self._revision, self._manifest = 0, None
        self._lent = shard is not None
        """Whether others may have written to the bare shard since `revision` last looked."""
        self._metadata = path / "meanbit" / "metadata.json"
        self._unfinished = path / "meanbit" / "creating"

    @property
    def exists(self) -> bool:
        return (self.path / "segments").is_dir() and not self._unfinished.exists()

    @property
    def is_taken(self) -> bool:
        """Whether anything is here other than meanbit's own files."""
        if self._unfinished.exists() or not self.path.exists():
            return False
        return not self.path.is_dir() or any(each.name != "meanbit" for each in self.path.iterdir())

    @property
    def shard(self) -> qe.EdgeShard:
        if self._shard is None:
            if not self.exists:
                raise InputError(f"{self.path} is not an edge shard. Check the path")
            try:
                self._shard = qe.EdgeShard.load(str(self.path))
            except Exception as error:
                if not is_locked_out(error):
                    raise
                raise InputError(
                    f"the edge shard {self.path} is open elsewhere. Close it there, or pass the "
                    "wrapped shard instead of its address"
                ) from error
        return self._shard

    def lend(self) -> qe.EdgeShard:
        with self.lock:
            if not self._lent:
                self._lent, self._manifest = True, self.shard.snapshot_manifest()
            return self.shard

    def revision(self) -> int:
        """A number that rises whenever a point may have lost our vector, or come without it."""
        with self.lock:
            if self._lent:
                # If nobody else holds the shard any longer, nobody else can write to it.
                self._lent = sys.getrefcount(self._shard) > sys.getrefcount(self._unshared)
                manifest = self.shard.snapshot_manifest()
                self._revision += manifest != self._manifest
                self._manifest = manifest
            return self._revision

    def update(self, operation: qe.UpdateOperation) -> None:
        """It raises no revision. Where one is due, do it within `revising`."""
        with self.lock:
            self.revision()
            self.shard.update(operation)
            if self._lent:
                self._manifest = self.shard.snapshot_manifest()

    @contextlib.contextmanager
    def revising(self, due: bool = True) -> Iterator[None]:
        with self.lock:
            self._revision += due
            yield

    def close(self) -> None:
        with self.lock:
            if self._shard is not None:
                self._shard.close()
                self._shard = None

    def create(self, config: qe.EdgeConfig, metadata: dict[str, Any]) -> None:
        if self.exists:
            raise InputError(f"the edge shard {self.path} already exists. Give a new folder")
        if self._unfinished.exists():
            self.remove()
        self._unfinished.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._unfinished, b"")
        write_atomically(self._metadata, json.dumps(metadata).encode())
        self._shard = qe.EdgeShard.create(str(self.path), config)
        self._shard.flush()
        self._unfinished.unlink()

    def remove(self) -> None:
        """Qdrant's own files."""
        self.close()
        for part in ("segments", "wal"):
            shutil.rmtree(self.path / part, ignore_errors=True)
        (self.path / _CONFIG).unlink(missing_ok=True)

    def remove_companion(self) -> None:
        shutil.rmtree(self.texts.parent)
        with contextlib.suppress(OSError):
            self.path.rmdir()  # Only if the shard has gone too.

    def config(self) -> models.CollectionConfig:
        """The shard's settings, as a collection's."""
        if not (self.path / _CONFIG).exists():
            _ = self.shard  # One unpacked from a snapshot writes the file when it is first loaded.
        stored = json.loads((self.path / _CONFIG).read_bytes())
        sparse = {
            name: {"modifier": each.pop("modifier", None), "index": _without_nulls(each) or None}
            for name, each in stored.get("sparse_vectors", {}).items()
        }
        optimizers = _without_nulls(stored.get("optimizers") or {})
        on_disk = stored.get("on_disk_payload") is not False
        params = {
            "vectors": stored["vectors"],
            "sparse_vectors": sparse or None,
            "on_disk_payload": on_disk,
            "payload": _placement(
                stored.get("payload_memory") or ("cold" if on_disk else "cached")
            ),
            "id_tracker": _placement(stored.get("id_tracker_memory")),
        }
        return models.CollectionConfig.model_validate(
            {
                "params": params,
                "hnsw_config": stored.get("hnsw_config") or HNSW_DEFAULTS,
                "optimizer_config": {
                    "default_segment_number": 0,
                    "flush_interval_sec": 0,
                    **optimizers,
                },
                "quantization_config": stored.get("quantization_config"),
                "metadata": self.metadata() or None,
            }
        )

    def reconfigure(self, **changes: Any) -> None:
        """Settings change only as a shard is loaded. It keeps those that are not given."""
        params = self.config().params
        current = {"vectors_config": params.vectors, "sparse_vectors_config": params.sparse_vectors}
        wanted = edge_config(**current | changes)
        self.shard.flush()
        self.close()
        self._shard = qe.EdgeShard.load(str(self.path), wanted)

    def metadata(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._metadata.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError, RecursionError) as error:
            raise SpaceError(
                f"{self._metadata} is damaged. Delete it and run meanbit.adapters.qdrant.rebuild"
            ) from error

    def update_metadata(self, changes: dict[str, Any]) -> None:
        # Edge does not replay its log, so the metadata must never get ahead of the points.
        self.shard.flush()
        self._metadata.parent.mkdir(exist_ok=True)
        write_atomically(
            self._metadata, json.dumps(_without_nulls(self.metadata() | changes)).encode()
        )

    def read_text(self, point_id: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.texts / f"{point_id}.json").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError, RecursionError):
            return None

    def write_text(self, point_id: str, payload: Any, *, replace: bool) -> None:
        content = json.dumps(payload).encode()
        write_atomically(self.texts / f"{point_id}.json", content, once=not replace)

    def delete_text(self, point_id: str) -> None:
        (self.texts / f"{point_id}.json").unlink(missing_ok=True)


def edge_config(**settings: Any) -> qe.EdgeConfig:
    """From the arguments of `create_collection`. A shard has no use for those about clusters."""
    sparse = settings.get("sparse_vectors_config") or {}
    dense = dense_vectors(settings.get("vectors_config"))
    graph = settings.get("hnsw_config")
    for name, params in dense.items():
        if params.hnsw_config and graph:
            merged = merged_graph(graph, params.hnsw_config)
            dense[name] = params.model_copy(update={"hnsw_config": merged})
    payload, tracker = settings.get("payload"), settings.get("id_tracker")
    return qe.EdgeConfig(
        vectors={name: to_edge(params) for name, params in dense.items()},
        sparse_vectors={name: to_edge(params) for name, params in sparse.items()},
        on_disk_payload=settings.get("on_disk_payload"),
        hnsw_config=to_edge(graph),
        quantization_config=to_edge(settings.get("quantization_config")),
        optimizers=to_edge(settings.get("optimizers_config")),
        payload_memory=to_edge(payload and payload.memory),
        id_tracker_memory=to_edge(tracker and tracker.memory),
    )


def merged_graph(*layers: Any) -> models.HnswConfigDiff:
    """A shard's vector inherits nothing once it has graph settings of its own."""
    given = (layer.model_dump(exclude_none=True) for layer in layers if layer)
    return models.HnswConfigDiff(**{key: value for each in given for key, value in each.items()})


def _placement(memory: str | None) -> dict[str, str] | None:
    return None if memory is None else {"memory": memory}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
