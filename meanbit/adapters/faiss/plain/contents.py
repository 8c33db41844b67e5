"""The ids, metric and vectors of a plain FAISS index, whatever it is nested in."""

import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.adapters.faiss.plain.parts import (
    copy_apart,
    files_of_lists,
    listed_ids,
    nested,
    read_with_parts,
)
from meanbit.adapters.files import SUFFIXES
from meanbit.core.checks import Floats, Ids, Metric, as_ids, check_dim
from meanbit.core.errors import InputError
from meanbit.core.storage import file_version

BINARY_SOURCE = (
    "it is a binary index, which holds bits and not the float vectors that centring needs. "
    "Give the float embeddings, or the float index, that it was made from"
)
_ROWS_A_READ = 1 << 15  # one system call reads under 2 GB
_EXACT = (faiss.IndexFlat, faiss.IndexIVFFlat, faiss.IndexHNSWFlat, faiss.IndexNSGFlat)


@dataclass(frozen=True)
class Contents:
    """`read(rows)` gives the vectors whose ids are `ids[rows]`."""

    dim: int
    ids: Ids
    read: Callable[[Ids], Floats]
    metric: Metric
    metric_type: int
    """How FAISS reports scores. Cosine over an L2 index is reported as 2 - 2 cos."""
    renumbers: bool = True
    """Whether ids are positions, which close up after a removal."""
    lossy: str = ""
    core: Any = None
    """The innermost index: the one that is searched."""
    check: Callable[[], None] = lambda: None
    """Raises if a file that the index lies in has been rewritten."""
    owners: tuple[Any, ...] = field(default=(), repr=False)
    """FAISS frees an inner index with its outer one, so the outer ones are held here."""


def is_binary_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"IB"


def load_plain(path: Path, *, mapped: bool = False) -> Any:
    try:
        if is_binary_file(path):
            raise InputError(f"cannot use {path}: {BINARY_SOURCE}")
        flags = faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY if mapped else 0
        return read_with_parts(path, flags)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (RuntimeError, MemoryError) as error:
        with path.open("rb") as file:
            if not re.fullmatch(rb"I\w\w\w", file.read(4)):  # How every FAISS index begins.
                raise InputError(
                    f"cannot read {path}: its format is unknown. Give a FAISS index, or vectors as "
                    f"{', '.join(SUFFIXES)}"
                ) from error
        raise InputError(
            f"cannot read {path}: this FAISS index is damaged, cut short, or from a newer FAISS"
        ) from error


def contents_of(index: Any, *, owned: bool = False) -> Contents:
    """Open an index for reading. One that is not `owned` by the caller is left as it was."""
    if isinstance(index, faiss.IndexBinary):
        raise InputError(f"cannot use this {type(index).__name__}: {BINARY_SOURCE}")
    if not isinstance(index, faiss.Index):
        raise InputError(f"a {type(index).__name__} is not a FAISS index")
    check_dim(index.d)
    for each in nested(index):
        for part in ("storage", "invlists"):
            if getattr(each, part, True) is None:
                raise _unsupported(each, f"it was saved without its {part}, so it has no vectors")
    try:
        contents = _unwrap(index, owned)
        contents.read(np.arange(min(1, len(contents.ids))))
    except RuntimeError as error:
        raise _unsupported(index, "FAISS cannot give its vectors back") from error
    as_ids(contents.ids, unique=True)
    return contents


def _unsupported(index: Any, cause: str) -> InputError:
    return InputError(
        f"cannot use this {type(index).__name__}: {cause}. "
        "Give the original vectors as a file, or in an IndexFlatIP or IndexFlatL2"
    )


def _unwrap(outer: Any, owned: bool) -> Contents:
    index = faiss.downcast_index(outer)
    if isinstance(index, faiss.IndexIDMap | faiss.IndexIDMap2):
        inner = _unwrap(index.index, owned)
        names = faiss.vector_to_array(index.id_map)
        if len(names) != len(inner.ids) or inner.ids.max(initial=-1) >= len(names):
            raise _unsupported(index, "remove_ids has put its ids out of step with its vectors")
        contents = replace(inner, ids=names[inner.ids], renumbers=False)
    elif isinstance(index, faiss.IndexPreTransform):
        contents = _untransform(index, _unwrap(index.index, owned))
    elif isinstance(index, faiss.IndexRefine):
        contents = _unwrap(index.refine_index, owned)
    else:
        contents = _innermost(index, owned)
    return replace(contents, owners=(*contents.owners, outer))


def _innermost(index: Any, owned: bool) -> Contents:
    if index.metric_type not in (faiss.METRIC_INNER_PRODUCT, faiss.METRIC_L2):
        names = {getattr(faiss, n): n for n in dir(faiss) if n.startswith("METRIC_")}
        raise _unsupported(
            index, f"its metric is {names.get(index.metric_type)}, not inner product or L2"
        )
    if isinstance(index, faiss.IndexLSH):
        raise _unsupported(index, "it holds only sign bits and ranks by Hamming distance")
    if isinstance(index, faiss.IndexIVFRaBitQFastScan):
        raise _unsupported(index, "FAISS decodes its lists to other vectors than it searches")
    inverted = isinstance(index, faiss.IndexIVF)
    if inverted and index.ntotal:
        ids = np.sort(listed_ids(index.invlists))
        index = _with_direct_map(index, owned)
    else:
        ids = np.arange(index.ntotal)

    def read(rows: Ids) -> Floats:
        if not len(rows):
            return np.empty((0, index.d), np.float32)
        return np.asarray(index.reconstruct_batch(ids[rows]))

    lossy = (
        f"This {type(index).__name__} holds only lossy codes, so the vectors read from it are "
        "approximations. For the best results, migrate from the original vectors."
    )
    metric: Metric = "euclid" if index.metric_type == faiss.METRIC_L2 else "dot"
    exact = isinstance(index, _EXACT)
    return Contents(
        index.d, ids, read, metric, index.metric_type, not inverted, "" if exact else lossy, index
    )


def map_afresh(lists: Any) -> None:
    lists.set_direct_map_type(faiss.DirectMap.NoMap)
    lists.set_direct_map_type(faiss.DirectMap.Hashtable)


def _with_direct_map(index: Any, owned: bool) -> Any:
    # A FastScan index that was read from a file has no decoder, and crashes on reconstruct.
    lacks_decoder = getattr(index, "fine_quantizer", True) is None
    # FAISS leaves rows that were added without ids out of a hash table, so that is built again.
    if index.direct_map.type != faiss.DirectMap.Array or lacks_decoder:
        if not owned:
            lists, index = index.invlists, copy_apart(index, with_lists=False)
            index.replace_invlists(lists, False)
        map_afresh(index)
        decoder = getattr(index, "pq", None) or getattr(index, "aq", None)
        if decoder is not None and getattr(index, "fine_quantizer", True) is None:
            index.fine_quantizer = decoder
    return index


def transforms_of(index: Any) -> list[Any]:
    return [faiss.downcast_VectorTransform(index.chain.at(i)) for i in range(index.chain.size())]


def _untransform(index: Any, inner: Contents) -> Contents:
    """Accept the chains under which the vectors read back rank as the index ranks them."""
    chain = transforms_of(index)
    metric, lossy = inner.metric, inner.lossy
    shifted = reduced = False
    for step in chain:
        if isinstance(step, faiss.NormalizationTransform):
            if shifted:
                raise _unsupported(index, "it already centres and normalises its vectors")
            if reduced or step.norm != 2:
                raise _unsupported(index, "its normalisation cannot be undone")
            metric = "cosine"
        elif isinstance(step, faiss.CenteringTransform):
            shifted = True
        elif _keeps_distances(step):
            shifted |= bool(getattr(step, "have_bias", False))
            reduced |= step.d_out < step.d_in
        else:
            raise _unsupported(index, f"its {type(step).__name__} changes distances")
    if shifted and (inner.metric_type != faiss.METRIC_L2 or inner.metric == "cosine"):
        raise _unsupported(index, "it already centres its vectors before their inner product")
    if reduced:
        if metric == "cosine":
            raise _unsupported(index, "it shortens vectors after normalising them")
        lossy = (
            f"This index keeps {inner.dim} of {index.d} dimensions, so the vectors read from it "
            "are lossy. Queries will be compared whole, so scores and thresholds change. For the "
            "best results, migrate from the original vectors."
        )

    def read(rows: Ids) -> Floats:
        vectors = inner.read(rows)
        for step in reversed(chain if len(rows) else []):
            vectors = step.reverse_transform(vectors)
        return vectors.reshape(len(rows), index.d)

    return replace(inner, dim=index.d, read=read, metric=metric, lossy=lossy)


def _keeps_distances(step: Any) -> bool:
    if isinstance(step, faiss.RemapDimensionsTransform):
        return bool(step.d_out >= step.d_in)
    if not isinstance(step, faiss.LinearTransform) or not step.is_trained:
        return False
    # FAISS's own flag is also set for a whitening PCA that was read from a file.
    matrix = faiss.vector_to_array(step.A)[: step.d_out * step.d_in].reshape(step.d_out, step.d_in)
    gram = matrix @ matrix.T if step.d_out <= step.d_in else matrix.T @ matrix
    return bool(np.allclose(gram, np.eye(len(gram)), atol=1e-3))


class OpenFile:
    """A file that is replaced stays readable as it was. One that is rewritten in place is not."""

    def __init__(self, path: Path) -> None:
        self.path, self.handle = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.handle)
        self.version = file_version(self.handle)

    def check(self) -> None:
        if file_version(self.handle) != self.version:
            raise changed_while_read(self.path)


class FlatFile:
    """The rows of a flat index, read from its file with no mapping, so that memory stays flat."""

    def __init__(self, file: OpenFile, start: int, dim: int) -> None:
        self.file, self.start, self.dim = file, start, dim

    def __call__(self, rows: Ids) -> Floats:
        vectors = np.empty((len(rows), self.dim), np.float32)
        breaks = (np.diff(rows) != 1) | (rows[1:] % _ROWS_A_READ == 0)
        edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(rows)]
        for first, last in pairwise(edges if len(rows) else []):
            offset = self.start + int(rows[first]) * self.dim * 4
            os.preadv(self.file.handle, [vectors[first:last].data], offset)
        return vectors


def changed_while_read(path: Path) -> InputError:
    return InputError(f"{path} changed while it was read. Run the command again")


def contents_of_file(path: Path) -> tuple[Contents, Any]:
    """What a FAISS file holds, and the mapped index itself."""
    version, index = file_version(path), load_plain(path, mapped=True)
    files = [OpenFile(file) for file in (path, *files_of_lists(index))]
    if files[0].version != version:
        raise changed_while_read(path)
    contents = contents_of(index, owned=True)
    count, dim, unchecked = len(contents.ids), contents.dim, contents.read
    id_mapped = isinstance(index, faiss.IndexIDMap | faiss.IndexIDMap2)
    inner = faiss.downcast_index(index.index) if id_mapped else index
    if count and isinstance(inner, faiss.IndexFlat | faiss.IndexHNSWFlat):
        # Such a file ends with the vectors, and then the ids if it has any.
        start = path.stat().st_size - 4 * count * dim - (8 + 8 * count if id_mapped else 0)
        direct, ends = FlatFile(files[0], start, dim), np.array([0, count - 1])
        if start > 0 and direct(ends).tobytes() == unchecked(ends).tobytes():
            unchecked = direct

    def check() -> None:
        for file in files:
            file.check()

    def read(rows: Ids) -> Floats:
        check()  # A mapping of a file that has shrunk would give SIGBUS.
        vectors = unchecked(rows)
        check()
        return vectors

    return replace(contents, read=read, check=check), index
