"""An Index as a folder. What is read is untrusted: every length and index is proven here."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meanbit.core import storage
from meanbit.core.arrays.matrix import ByteMatrix, aligned
from meanbit.core.checks import Ids, as_ids, check_count
from meanbit.core.index.folder import load_folder, save_folder
from meanbit.core.index.id_map import IdMap
from meanbit.core.index.partitions import Partitions
from meanbit.core.index.snapshot import Snapshot
from meanbit.core.storage import Arrays, StrPath, take

KIND = "Index"
VERSION = 1


def save(
    snapshot: Snapshot,
    folder: StrPath,
    attachment: bytes,
    saved_ids: Callable[[Ids], Ids] | None = None,
) -> Snapshot:
    """Returns the same rows, with their vectors mapped from the folder."""
    whole = snapshot.id_map.live == snapshot.id_map.count
    state = snapshot.settled() if whole else snapshot.renumbered()
    partitions, id_map = state.partitions, state.id_map
    if saved_ids is not None:
        id_map = IdMap.of(saved_ids(id_map.ids_of(np.arange(id_map.count))), 0)
    arrays = {
        "blocks": partitions.blocks[: (partitions.count + 63) >> 6],
        "slots": partitions.slots[: partitions.count],
        "starts": partitions.starts,
        "first_parts": partitions.first_parts,
        **(partitions.centres.arrays("centres") if partitions.centres else {}),
        "ids": None if id_map.ids is None else id_map.ids[: id_map.count],
    }
    saved = state.saved({"next_id": id_map.next_id}, arrays, attachment)
    kept = None if whole else snapshot.id_map.live_slots()
    return replace(state, vectors=save_folder(folder, KIND, VERSION, saved, kept))


def load(folder: StrPath) -> tuple[Snapshot, bytes]:
    space, settings, arrays, vectors = saved = load_folder(folder, KIND, VERSION)
    with storage.parsing(KIND):
        empty = Snapshot.empty(space, None)
        partitions = _partitions(empty.partitions, arrays)
        if partitions.centres and vectors is None:
            raise ValueError("it has partitions but no vectors")
        count = partitions.count
        ids = take(arrays, "ids", np.int64, count) if "ids" in arrays else np.arange(count)
        next_id = check_count("next_id", settings["next_id"], 0, 2**63)
        id_map = IdMap.of(as_ids(ids, unique=True), next_id)
        return replace(empty, partitions=partitions).restored(saved, id_map)


def _partitions(empty: Partitions, arrays: Arrays) -> Partitions:
    slots = take(arrays, "slots", np.uint32, None)
    seen = np.zeros(len(slots), np.bool_)
    seen[slots] = True
    if not seen.all():
        raise ValueError("a slot is used twice")
    stored = take(arrays, "blocks", np.uint8, (len(slots) + 63) >> 6, empty.blocks.shape[1], 64)
    blocks = aligned(stored.shape, np.uint8)
    blocks[:] = stored
    centres, first_parts = None, None
    if "centres" in arrays:
        centres = ByteMatrix.read(arrays, "centres", empty.cells.dim)
        first_parts = _steps(arrays, "first_parts", empty.cells.count, centres.count, 1)
        check_count("the number of partitions", centres.count, 1, 65_534)
    starts = _steps(arrays, "starts", (centres or empty.cells).count, len(slots), 0)
    return Partitions(
        empty.cells, empty.euclid, blocks, slots, len(slots), starts, centres, first_parts
    )


def _steps(arrays: Arrays, name: str, count: int, end: int, least: int) -> np.ndarray:
    """`count` steps from 0 to `end`, each of at least `least`."""
    steps = take(arrays, name, np.int64, count + 1)
    inside = steps.min() == steps[0] == 0 and steps.max() == steps[-1] == end
    if not inside or np.diff(steps).min() < least:
        raise ValueError(f"{name} is out of order")
    return steps
