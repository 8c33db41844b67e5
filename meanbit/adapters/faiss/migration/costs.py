"""The layouts that a FAISS index can be upgraded to, and what each costs."""

from typing import NamedTuple

from meanbit.adapters.contract import Capabilities, Layout, Option
from meanbit.adapters.contract.layout import RUNTIME
from meanbit.core.codecs import SIGN_CODECS

BINARY_INDEXES = ("binary-flat", "binary-ivf", "binary-hnsw")
HNSW_NEIGHBOURS = 32
MAX_HAMMING_CANDIDATES = 8192

PROGRAM = {"program": 48_000_000}
"""Python, NumPy and FAISS."""
_RESCORE_BYTES = {"float32": 4, "float16": 2, "int8": 1, "none": 0}
_ROW_BYTES = {None: 4, "binary-ivf": 8}  # for the number of a row that is kept out of order
_FEWEST_PARTITIONED = {1: 110_000, 2: 8192}
_DISK = "The disk in use grows, since the originals are kept for rescoring."
CAPABILITIES = Capabilities(
    "FAISS", ("allocated", *SIGN_CODECS), tuple(_RESCORE_BYTES), BINARY_INDEXES, 2
)
_LOAD_LINE = "Applications open the target with meanbit.adapters.faiss.read_index(path)."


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
        if layout.whiten:
            whole = ram | {"graph": 0, "whitened": ram["originals"]}
            held = PROGRAM | RUNTIME | whole | {"originals": 0}
            return Option("whitened floats", layout, held, whole, notices=[_LOAD_LINE])
        return Option(
            "centred floats", layout, PROGRAM | ram, ram, notices=[notice], query_mean=False
        )
    copies = layout.copies or 1
    ram = {
        "codes": copies * count * (layout.code_bytes or -(-dim // 8)),
        "side data": (8 * has_ids + copies * _ROW_BYTES.get(layout.index, 0)) * count,
    }
    if layout.index is None and count >= _FEWEST_PARTITIONED[copies]:
        ram["partitions"] = min(count // 64, 16_000) * dim * 9 // 8
    if layout.index == "binary-hnsw":
        ram["graph"] = count * (8 * HNSW_NEIGHBOURS + 16)
    disk = {**ram, "originals": count * dim * _RESCORE_BYTES[layout.rescore or "float32"]}
    notices = [_LOAD_LINE, *[_DISK] * (layout.rescore == "float32")]
    ram = PROGRAM | RUNTIME | ram
    if layout.index is None:
        label = f"{layout.codec} codes" + ", two copies" * (copies > 1)
        return Option(label, layout, ram, disk, "codes", notices=notices, scans_itself=True)
    return Option(
        f"{layout.codec} codes in {layout.index}",
        layout,
        ram,
        disk,
        "hamming",
        notices=notices,
        max_candidates=MAX_HAMMING_CANDIDATES,
    )


def all_options(size: Size) -> list[Option]:
    wanted = [
        Layout("centred"),
        *(Layout("original", codec) for codec in ("binary-centred", "rotated", "allocated")),
        *[Layout("original", copies=2)] * (size.rows >= _FEWEST_PARTITIONED[2]),
        Layout("original", "rotated", index="binary-flat"),
    ]
    return [option_for(layout.completed(CAPABILITIES), size) for layout in wanted]
