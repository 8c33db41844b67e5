"""A plain index may keep its inverted lists in a file of their own. That file is only ever read."""

import filecmp
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from meanbit.core.checks import Ids
from meanbit.core.errors import InputError

_INNER = ("index", "base_index", "refine_index", "index_ivf", "quantizer", "storage")


def nested(outer: Any) -> Iterator[Any]:
    """This index, and every index within it."""
    yield (index := faiss.downcast_index(outer))
    for name in _INNER:
        if isinstance(inner := getattr(index, name, None), faiss.Index):
            yield from nested(inner)


def _on_disk(index: Any) -> Iterator[tuple[Any, Any]]:
    for each in nested(index):
        if isinstance(each, faiss.IndexIVF) and each.invlists is not None:
            lists = faiss.downcast_InvertedLists(each.invlists)
            if isinstance(lists, faiss.OnDiskInvertedLists):
                yield each, lists


def files_of_lists(index: Any) -> list[Path]:
    return [Path(lists.filename) for _, lists in _on_disk(index) if lists.totsize]


def listed_ids(lists: Any) -> Ids:
    sizes = ((number, lists.list_size(number)) for number in range(lists.nlist))
    parts = [faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes if size]
    return np.concatenate([np.empty(0, np.int64), *parts])


def read_with_parts(path: Path, flags: int) -> Any:
    """FAISS would map whatever lies at the path that the index names, whatever its size."""
    try:
        index = faiss.read_index(str(path), flags | faiss.IO_FLAG_SKIP_IVF_DATA)
    except RuntimeError:  # Lists within the file cannot be skipped.
        return faiss.read_index(str(path), flags)
    for _, lists in _on_disk(index):
        if lists.totsize:
            file = _find_lists(path, Path(lists.filename), lists.totsize)
            lists.filename, lists.read_only = str(file), True
            lists.do_mmap()
            if np.count_nonzero(listed_ids(lists) == 0) > 1:
                raise _lacks_lists(path, f"{file} has blank stretches, or the id 0 twice")
    return index


def _find_lists(index: Path, named: Path, size: int) -> Path:
    """The folder may have been moved or copied, and a relative path may start anywhere."""
    near = [
        *(index.parent.joinpath(*named.parts[start:]) for start in range(len(named.parts))),
        *(folder / named for folder in index.parents[: len(named.parts)]),
    ]
    found = sorted({file.resolve() for file in (named, *near) if file.is_file()})
    if not found:
        raise _lacks_lists(index, f"they are neither at {named} nor beside the index")
    fitting = [file for file in found if file.stat().st_size == size]
    if not fitting:
        held = found[0].stat().st_size
        raise _lacks_lists(index, f"{found[0]} has {held:,} bytes, and should have {size:,}")
    for other in fitting[1:]:
        if not filecmp.cmp(fitting[0], other, shallow=False):
            raise InputError(
                f"the lists of {index} may be {fitting[0]} or {other}, and these differ. "
                "Rename the one that does not belong to it"
            )
    return next((file for file in fitting if file.is_relative_to(index.parent)), fitting[0])


def _lacks_lists(index: Path, cause: str) -> InputError:
    return InputError(
        f"cannot read {index}: it keeps its lists in a file of their own, and {cause}. "
        "Put the file that was saved with this index beside it"
    )


def copy_apart(index: Any, *, with_lists: bool = True) -> Any:
    """A copy that shares no file with `index`. Lists that lay on disk are in memory, if wanted."""
    on_disk = [lists for _, lists in _on_disk(index)]
    reader = faiss.VectorIOReader()
    faiss.copy_array_to_vector(faiss.serialize_index(index), reader.data)
    copy = faiss.read_index(reader, faiss.IO_FLAG_SKIP_IVF_DATA if on_disk else 0)
    for (owner, _), lists in zip(list(_on_disk(copy)), on_disk, strict=True):
        held = faiss.ArrayInvertedLists(lists.nlist, lists.code_size)
        for number in range(lists.nlist if with_lists else 0):
            if size := lists.list_size(number):
                held.add_entries(number, size, lists.get_ids(number), lists.get_codes(number))
        held.this.disown()
        owner.replace_invlists(held, True)
    return copy
