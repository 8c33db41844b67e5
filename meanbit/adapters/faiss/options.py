"""The layouts that a FAISS index can be upgraded to, and what each costs."""

from typing import NamedTuple

from meanbit.adapters.contract import Layout, Option
from meanbit.core.checks import check_choice
from meanbit.core.codecs import SIGN_CODECS
from meanbit.core.errors import InputError

BINARY_INDEXES = ("binary-flat", "binary-ivf", "binary-hnsw")
HNSW_NEIGHBOURS = 32
MAX_HAMMING_CANDIDATES = 8192

_RESCORE_BYTES = {"float32": 4, "float16": 2, "int8": 1, "none": 0}
_ROW_BYTES = {None: 4, "binary-ivf": 8}  # for the number of a row that is kept out of order
_LOAD_LINE = "Applications open the target with meanbit.adapters.faiss.read_index(path)."


def complete(wanted: Layout) -> Layout:
    """Fill in the defaults, and refuse flags that do not go together."""
    check_choice("--index", wanted.index, (None, *BINARY_INDEXES))
    usual = "rotated" if wanted.index else "none" if wanted.scores == "centred" else "allocated"
    codec, rescore = wanted.codec or usual, wanted.rescore or "float32"
    check_choice("--codec", codec, ("none", *SIGN_CODECS, "allocated"))
    check_choice("--rescore", rescore, tuple(_RESCORE_BYTES))
    if wanted.index and codec not in SIGN_CODECS:
        raise InputError(
            f"--index {wanted.index} compares sign bits, so it cannot hold --codec {codec}. "
            "Choose --codec rotated or binary-centred, or leave out --index"
        )
    if wanted.index and rescore == "none":
        raise InputError(
            f"--index {wanted.index} gives Hamming distances, and needs rescoring to give scores. "
            "Choose --rescore int8, or leave out --index"
        )
    if codec == "none":
        if wanted.scores == "original":
            raise InputError("--scores original with --codec none changes nothing. Choose a codec")
        if wanted.code_bytes is not None or rescore != "float32":
            raise InputError("--code-bytes and --rescore apply to codes. Choose a --codec")
    return Layout(wanted.scores, codec, wanted.code_bytes, rescore, wanted.index)


class Size(NamedTuple):
    rows: int
    dim: int
    has_ids: bool
    graph: int  # bytes of the source's graph, which centred floats keep


def option_for(layout: Layout, size: Size) -> Option:
    """The cost of a complete layout."""
    count, dim, has_ids, graph = size
    if layout.codec == "none":
        ram = {"originals": 4 * dim * count, "graph": graph, "side data": 16 * count}
        notice = "Plain faiss.read_index opens the target, and centres queries and new vectors."
        return Option("centred floats", layout, ram, ram, notices=[notice], query_mean=False)
    ram = {
        "codes": count * (layout.code_bytes or -(-dim // 8)),
        "side data": (8 * has_ids + _ROW_BYTES.get(layout.index, 0)) * count,
    }
    if layout.index == "binary-hnsw":
        ram["graph"] = count * (8 * HNSW_NEIGHBOURS + 16)
    disk = {**ram, "originals": count * dim * _RESCORE_BYTES[layout.rescore or "float32"]}
    if layout.index is None:
        return Option(f"{layout.codec} codes", layout, ram, disk, "codes", notices=[_LOAD_LINE])
    return Option(
        f"{layout.codec} codes in {layout.index}",
        layout,
        ram,
        disk,
        "hamming",
        notices=[_LOAD_LINE],
        max_candidates=MAX_HAMMING_CANDIDATES,
    )


def all_options(size: Size) -> list[Option]:
    wanted = [
        Layout("centred"),
        *(Layout("original", codec) for codec in ("binary-centred", "rotated", "allocated")),
        Layout("original", "rotated", index="binary-flat"),
    ]
    return [option_for(complete(layout), size) for layout in wanted]
