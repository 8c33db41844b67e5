"""An Index as a folder. What is read is untrusted: every length and index is proven here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np

from meanbit.core import storage
from meanbit.core.arrays.matrix import ByteMatrix, aligned
from meanbit.core.checks import Ids, check_count
from meanbit.core.index.folder import load_folder, save_folder
from meanbit.core.index.id_map import IdMap
from meanbit.core.index.partitions import Partitions
from meanbit.core.index.snapshot import Snapshot
from meanbit.core.storage import Arrays, StrPath, take

KIND = "Index"
VERSION = 2
# Past this share of removed rows, a save closes the gaps, which rewrites every file.
_MOST_DEAD = 1 / 32


def save(
    snapshot: Snapshot,
    folder: StrPath,
    attachment: bytes,
    saved_ids: Callable[[Ids], Ids] | None = None,
) -> Snapshot:
    """Returns the same rows, with their vectors mapped from the folder."""
    gapped = snapshot.id_map.live < (1 - _MOST_DEAD) * snapshot.id_map.count
    state = snapshot.renumbered() if gapped else snapshot
    state = state.settled() if state.unsettled else state
    partitions, id_map = state.partitions, state.id_map
    if saved_ids is not None:
        id_map = IdMap.of(saved_ids(id_map.ids_of(np.arange(id_map.count))), 0)
    arrays = {
        "blocks": partitions.blanked(state.id_map.alive()),
        "slots": partitions.slots[: partitions.count],
        "starts": partitions.starts,
        **(partitions.centres.arrays("centres") if partitions.centres else {}),
        "ids": None if id_map.ids is None else id_map.ids[: id_map.count],
    }
    settings = _Settings(id_map.next_id, id_map.count, state.copies, partitions.router is not None)
    saved = state.saved(msgspec.to_builtins(settings), arrays, attachment)
    kept = snapshot.id_map.live_slots() if gapped else None
    return replace(state, vectors=save_folder(folder, KIND, VERSION, saved, kept))


class _Settings(msgspec.Struct):
    next_id: int
    slots: int | None = None  # In version 1, each slot has one code.
    copies: Annotated[int, msgspec.Meta(ge=1, le=2)] = 1
    router: bool = False


def load(folder: StrPath) -> tuple[Snapshot, bytes]:
    space, stored, arrays, vectors = saved = load_folder(folder, KIND, VERSION)
    with storage.parsing(KIND):
        settings = msgspec.convert(stored, _Settings)
        empty = Snapshot.empty(space, None, settings.copies)
        partitions = _partitions(empty.partitions, arrays, settings.copies)
        if (partitions.centres or settings.copies > 1) and vectors is None:
            raise ValueError("it has partitions but no vectors")
        if settings.router and partitions.centres:
            partitions = partitions.with_router(space.need_coder())
        count = partitions.count if settings.slots is None else settings.slots
        check_count("slots", count, 0, partitions.count + len(arrays["dead"]))
        ids = take(arrays, "ids", np.int64, count) if "ids" in arrays else np.arange(count)
        next_id = check_count("next_id", settings.next_id, 0, 2**63)
        state, attachment = replace(empty, partitions=partitions).restored(saved, ids, next_id)
        _check_slots(partitions, state.id_map)
        return state, attachment


def _partitions(empty: Partitions, arrays: Arrays, copies: int) -> Partitions:
    slots = take(arrays, "slots", np.uint32, None)
    stored = take(arrays, "blocks", np.uint8, (len(slots) + 63) >> 6, empty.blocks.shape[1], 64)
    blocks = aligned(stored.shape, np.uint8)
    blocks[:] = stored
    centres = None
    if "centres" in arrays:
        centres = ByteMatrix.read(arrays, "centres", empty.cells.dim)
        check_count("the number of partitions", centres.count, 1, 65_534)
    starts = _starts(arrays, (centres or empty.cells).count, len(slots))
    held = copies if centres else 1
    return Partitions(empty.cells, empty.euclid, blocks, slots, len(slots), starts, centres, held)


def _check_slots(partitions: Partitions, id_map: IdMap) -> None:
    if partitions.count and partitions.slots.max() >= id_map.count:
        raise ValueError("a code's slot does not exist")
    codes = np.zeros(id_map.count, np.int32)
    np.add.at(codes, partitions.slots[: partitions.starts[-1]], np.int32(1))
    np.add.at(codes, partitions.slots[partitions.starts[-1] :], np.int32(partitions.copies))
    if (codes[id_map.alive()] != partitions.copies).any():
        raise ValueError("a slot has too many codes, or too few")


def _starts(arrays: Arrays, count: int, end: int) -> Ids:
    starts: Ids = take(arrays, "starts", np.int64, count + 1)
    if not starts.min() == starts[0] == 0 or starts.max() > end or np.diff(starts).min() < 0:
        raise ValueError("starts is out of order")
    return starts
