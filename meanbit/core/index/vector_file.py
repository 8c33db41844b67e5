"""The vectors that rescoring reads. They live in mapped files, so they take no RAM of ours."""

import math
import mmap
import os
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, Self, TypeAlias

import numpy as np

from meanbit.core.arrays.exact import ExactSearch, lengths, top_k, unit
from meanbit.core.arrays.pages import release_pages
from meanbit.core.arrays.parallel import stop_if_exiting
from meanbit.core.checks import Codes, Floats, Ids, check_choice, chunks, for_kernel, slices
from meanbit.core.index.segments import has_size, mapped_in_a_row, path_in
from meanbit.core.kernels import rescoring
from meanbit.core.kernels.paging import bring_in
from meanbit.core.space.extent import has_huge_column
from meanbit.core.space.space import Space
from meanbit.core.space.transform import needs_direction
from meanbit.core.storage import replacing

Rescore: TypeAlias = Literal["float32", "float16", "int8"]

_LARGEST = {"float16": 32768.0, "int8": 127.0}
_IN_RAM_BYTES = 8 << 20
FILE_BYTES = 8 << 20
_LARGEST_PAGE = 64 << 10


class _Spool:
    """Rows added since loading: in RAM while few, then in a temporary file."""

    def __init__(self, row_bytes: int) -> None:
        self.rows: Codes = np.empty((0, row_bytes), np.uint8)
        self.used = 0
        self.file: IO[bytes] | None = None
        self.process = os.getpid()

    def append(self, rows: Codes) -> None:
        needed, row_bytes = self.used + len(rows), rows.shape[1]
        if needed > len(self.rows):
            old, in_ram = self.rows[: self.used], self.file is None
            if in_ram and 2 * needed * row_bytes <= _IN_RAM_BYTES:
                self.rows = np.resize(old, (2 * needed, row_bytes))
            else:
                file = self.file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                if in_ram:
                    _write_at(file, 0, old)
                file.truncate(2 * needed * row_bytes)
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self.rows, self.file = _mapped(pages, row_bytes), file
        if self.file is None:
            self.rows[self.used : needed] = rows
        else:  # Not through the map: a full disk is then an OSError, not a signal.
            _write_at(self.file, self.used * row_bytes, rows)
        self.used = needed

    def __del__(self) -> None:
        if self.file is not None:
            self.file.close()


@dataclass(frozen=True, eq=False)
class VectorFile:
    """Vectors numbered by slot from 0. Appending makes a new VectorFile; this one stays valid.

    A float32 row is the vector itself. A narrower one is (length, step, values), and stands for
    length * (mean + step * values), so that its few bits are not spent on the mean.
    """

    space: Space
    kind: Rescore
    saved: Codes
    added: Codes
    spool: _Spool
    files: tuple[tuple[str, int], ...] = ()
    """Those behind `saved`, each with its number of rows."""
    blank: Ids = field(default_factory=lambda: np.zeros(0, np.int64))
    """The removed slots that hold zeros in those files."""

    @classmethod
    def empty(cls, space: Space, kind: Rescore = "float32") -> Self:
        check_choice("rescore", kind, ("float32", "float16", "int8"))
        spool = _Spool(space.dim * np.dtype(kind).itemsize + 8 * (kind != "float32"))
        return cls(space, kind, _frozen(spool.rows), _frozen(spool.rows), spool)

    @classmethod
    def for_index(cls, space: Space, kind: Rescore) -> Self:
        """Where one column dwarfs the rest, eight bits leave too few steps for them."""
        if kind == "int8" and space.shortlist_share and has_huge_column(space.transform.gauges):
            kind = "float16"
            warnings.warn("one column is too large for int8, so float16 is kept", stacklevel=4)
        return cls.empty(space, kind)

    @classmethod
    def open(
        cls, space: Space, kind: Rescore, folder: Path, files: list[tuple[str, int]], blank: Ids
    ) -> Self:
        """Map what `save` wrote."""
        empty = cls.empty(space, kind)
        sizes = [(path_in(folder, name), rows * empty.row_bytes) for name, rows in files if rows]
        if any(size % _LARGEST_PAGE for _, size in sizes[:-1]):
            raise ValueError("a vector file ends inside a page")
        saved = _mapped(mapped_in_a_row(sizes), empty.row_bytes) if sizes else empty.saved
        return replace(empty, saved=saved, files=tuple(files), blank=blank)

    def save(self, folder: Path, blank: Ids, slots: Ids | None = None) -> Self:
        """Write all vectors but the rising `blank` ones, or else those `slots` in that order.

        Files that the folder already has are kept. Returns the vectors, mapped from there.
        """
        step = _LARGEST_PAGE // math.gcd(self.row_bytes, _LARGEST_PAGE)
        size = step * max(1, FILE_BYTES // (step * self.row_bytes))
        changed = set((np.setdiff1d(blank, self.blank, assume_unique=True) // size).tolist())
        held, files = dict(enumerate(self.files if slots is None else ())), []
        for number, part in enumerate(slices(len(self if slots is None else slots), size)):
            name, count = held.get(number, ("", 0))
            kept = number not in changed and count == part.stop - part.start
            if not (kept and has_size(folder / name, count * self.row_bytes)):
                rows = self._part(part, slots)
                rows[blank[(part.start <= blank) & (blank < part.stop)] - part.start] = 0
                with replacing(folder / (name := f"vectors-{uuid.uuid4().hex}.bin")) as file:
                    file.write(rows.data)
                if number:
                    self.release()
            files.append((name, part.stop - part.start))
        return self.open(self.space, self.kind, folder, files, blank)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Rows never change, so they are shared. Later ones go to a spool of the copy's own."""
        return replace(self, spool=_Spool(self.row_bytes))

    def __len__(self) -> int:
        return len(self.saved) + len(self.added)

    @property
    def row_bytes(self) -> int:
        return int(self.saved.shape[1])

    def appended(self, vectors: Floats) -> Self:
        """`vectors` must have passed `space.check`."""
        parts = chunks(len(vectors), self.space.dim)
        return self._extended(self._pack(vectors[part]) for part in parts)

    def only(self, slots: Ids) -> Self:
        """These slots alone, numbered from 0 again."""
        return self.empty(self.space, self.kind).with_rows_of(self, slots)

    def with_rows_of(self, other: Self, slots: Ids) -> Self:
        return self._extended(other._stream(slots))

    def read(self, slots: Ids) -> Floats:
        return self._unpack(self._rows(slots))

    def rounded(self, vectors: Floats) -> Floats:
        """What `read` would give for these vectors."""
        with np.errstate(all="ignore"):
            return self._unpack(self._pack(vectors))

    def batches(self, slots: Ids | None = None) -> Iterator[Floats]:
        """All vectors, or those `slots`, in bounded memory."""
        return map(self._unpack, self._stream(slots))

    def rescore(self, prepared: Floats, shortlists: Ids, k: int) -> tuple[Floats, Ids]:
        """The best `k` of each row of slots, for `space.prepare_queries(...)`; -1 pads both."""
        return self.rescore_all(prepared, shortlists, k)[:2]

    def rescore_all(self, prepared: Floats, shortlists: Ids, k: int) -> tuple[Floats, Ids, Floats]:
        """As `rescore`, and then the score of every slot that was listed."""
        if prepared.shape != (len(shortlists), self.space.transform.origin.size):
            raise ValueError("expected one prepared query for each shortlist")
        scores, slots = no_hits(len(prepared), k)
        if self.stored is not None:
            queries, lists = for_kernel(prepared, np.float32), for_kernel(shortlists, np.int64)
            return scores, slots, rescoring.rescore(queries, self.stored, lists, scores, slots)
        every = np.full(shortlists.shape, -np.inf, np.float32)
        for row, padded in enumerate(shortlists):
            listed = padded[padded >= 0]
            exact = self._compare(prepared[row : row + 1], self.read(listed))
            best, every[row, padded >= 0] = top_k(exact, k)[0], exact[0]
            scores[row, : len(best)], slots[row, : len(best)] = exact[0, best], listed[best]
        return scores, slots, every

    def search_exactly(self, prepared: Floats, slots: Ids, k: int) -> tuple[Floats, Ids]:
        """As `rescore`, with the same `slots` for every query."""
        if len(prepared) <= 8 or len(slots) <= 2 * k:
            return self.rescore(prepared, np.broadcast_to(slots, (len(prepared), len(slots))), k)
        # A few more than k, since the matrix product rounds differently.
        search = ExactSearch(prepared, k + 4, self._compare)
        for vectors in self.batches(slots):
            search.add(vectors)
        return self.rescore(prepared, slots[search.rows], k)

    def release(self) -> None:
        """Hand mapped pages back to the system's cache, so that a pass leaves no footprint."""
        release_pages(self.saved)
        release_pages(self.added)

    @cached_property
    def stored(self) -> rescoring.Stored | None:
        """What the kernel needs; None where blocks or a projection define the score."""
        space = self.space
        if space.scores == "original":
            measures = {
                "dot": rescoring.DOT,
                "cosine": rescoring.COSINE,
                "euclid": rescoring.EUCLID,
            }
            measure = measures[space.metric]
        elif space.invertible:
            measure = rescoring.CENTRED_EUCLID if space.metric == "euclid" else rescoring.CENTRED
        else:
            return None
        mean = np.concatenate([space.mean, np.zeros(-space.dim % 16, np.float32)])
        return rescoring.Stored(self.saved, self.added, mean, np.dtype(self.kind).itemsize, measure)

    def _compare(self, prepared: Floats, vectors: Floats) -> Floats:
        return self.space.transform.compare(prepared, self.space.transform.prepare(vectors))

    def _extended(self, parts: Iterator[Codes]) -> Self:
        spool = self.spool
        # A forked process, or an older VectorFile, must not write over the spool's end.
        if spool.process != os.getpid() or spool.used != len(self.added):
            spool = _Spool(self.row_bytes)
            for part in chunks(len(self.added), self.space.dim):
                spool.append(self.added[part])
        try:
            for rows in parts:
                spool.append(rows)
        except BaseException:
            spool.used = len(self.added)
            raise
        return replace(self, added=_frozen(spool.rows[: spool.used]), spool=spool)

    def _stream(self, slots: Ids | None) -> Iterator[Codes]:
        for part in chunks(len(self) if slots is None else len(slots), self.space.dim):
            stop_if_exiting()
            yield self._part(part, slots)
            if part.start:
                self.release()

    def _part(self, part: slice, slots: Ids | None) -> Codes:
        return self._rows(np.arange(part.start, part.stop) if slots is None else slots[part])

    def _rows(self, slots: Ids) -> Codes:
        bring_in(self.saved, self.added, for_kernel(slots, np.int64))
        later = slots >= len(self.saved)
        if not later.any():
            return self.saved[slots]
        if later.all():
            return self.added[slots - len(self.saved)]
        rows = self.saved[np.where(later, 0, slots)]
        rows[later] = self.added[slots[later] - len(self.saved)]
        return rows

    def _pack(self, vectors: Floats) -> Codes:
        if self.kind == "float32":
            return vectors.view(np.uint8)
        normalised = needs_direction(self.space.metric, self.space.scores)
        length = lengths(vectors) if normalised else np.ones_like(vectors[:, :1])
        centred = (unit(vectors) if normalised else vectors) - self.space.mean
        step = np.maximum(np.abs(centred).max(1, keepdims=True) / _LARGEST[self.kind], 1e-35)
        values = np.rint(centred / step) if self.kind == "int8" else centred / step
        return np.hstack([part.view(np.uint8) for part in (length, step, values.astype(self.kind))])

    def _unpack(self, rows: Codes) -> Floats:
        if self.kind == "float32":
            return rows.view(np.float32)
        length, step = np.hsplit(rows[:, :8].view(np.float32), 2)
        vectors: Floats = (rows[:, 8:].view(self.kind) * step + self.space.mean) * length
        return vectors


def no_hits(queries: int, k: int) -> tuple[Floats, Ids]:
    return np.full((queries, k), -np.inf, np.float32), np.full((queries, k), -1, np.int64)


def _frozen(rows: Codes) -> Codes:
    view = rows.view()
    view.flags.writeable = False
    return view


def _mapped(pages: mmap.mmap, row_bytes: int) -> Codes:
    # Else each row would bring hundreds of its neighbours. `bring_in` reads ahead where that helps.
    pages.madvise(mmap.MADV_RANDOM)
    return np.ndarray((len(pages) // row_bytes, row_bytes), np.uint8, pages)


def _write_at(file: IO[bytes], offset: int, rows: Codes) -> None:
    data = np.ascontiguousarray(rows).reshape(-1).data
    while len(data):
        written = os.pwrite(file.fileno(), data, offset)
        data, offset = data[written:], offset + written
