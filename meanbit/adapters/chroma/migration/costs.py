"""The ways to run a Chroma collection, and the RAM and disk that each takes.

The constants are bytes a record, from `benchmarks.chroma`. Documents and the user's metadata cost
the same in every layout and are left out.
"""

from meanbit.adapters.chroma.stored.vector_folders import COPIES, SERVABLE
from meanbit.adapters.contract import Capabilities, Description, Layout, Option
from meanbit.adapters.contract.layout import RUNTIME

CODECS = ("allocated", "rotated", "binary-centred", "binary")

_PROGRAM = {"program": 112_000_000}  # Python, NumPy and Chroma.
_GRAPH_RAM = 550
_NAME_RAM = 80
_GRAPH_DISK = 380
_PLACEHOLDER_RAM = 550
_PLACEHOLDER_DISK = 250
_LENGTHS = 12
# Base64, once in a table and once in its index, on pages that are not quite full.
_METADATA_GROWTH = 3.2

_BYPASS = (
    "Deploy wrap(client) first: an unwrapped client's add, upsert and query fail on the "
    "dimension, and its get returns the stored form."
)
_IN_FOLDER = (
    "The vectors move to meanbit-vectors in the store's folder, so back up the whole folder. "
    "If `chroma run` is to serve this folder, "
    f"end its address in {SERVABLE} instead."
)
_IN_RECORDS = (
    "The disk grows, as Chroma keeps metadata twice. Each process that searches loads the codes "
    "into its own RAM on its first query."
)


def floats(label: str, count: int, dim: int, layout: Layout | None = None) -> Option:
    ram = _PROGRAM | {"originals": 4 * dim * count, "graph": _GRAPH_RAM * count}
    disk = {"originals": 4 * dim * count, "graph": _GRAPH_DISK * count}
    if layout is None:
        return Option(label, None, ram, disk)
    saves = "This saves no RAM: the floats stay in Chroma's graph."
    ram["side data"] = disk["side data"] = _LENGTHS * count
    if layout.whiten:
        disk["packed originals"] = round(4 * dim * _METADATA_GROWTH * count)
    return Option(label, layout, ram, disk, notices=(_BYPASS, saves))


def compact(label: str, count: int, dim: int, layout: Layout | None, *, in_folder: bool) -> Option:
    size = (layout and layout.code_bytes) or -(-dim // 8)
    size, growth = (COPIES * size, 1) if in_folder else (size, _METADATA_GROWTH)
    ram = {"codes": size, "side data": _NAME_RAM, "graph": _PLACEHOLDER_RAM}
    disk = {"originals": 4 * dim * growth, "codes": size * growth, "graph": _PLACEHOLDER_DISK}
    return Option(
        label,
        layout,
        _PROGRAM | RUNTIME | {part: each * count for part, each in ram.items()},
        {part: round(each * count) for part, each in disk.items()},
        scan="codes",
        notices=(_BYPASS, _IN_FOLDER if in_folder else _IN_RECORDS),
        max_candidates=2000 if in_folder else 1000,
        scans_itself=True,
        looked_up="hits" if in_folder else "candidates",
    )


def offer(source: Description, wanted: Layout, *, in_folder: bool) -> Option:
    layout = wanted.completed(Capabilities("Chroma", CODECS))
    if layout.codec == "none":
        return floats(
            "whitened floats" if layout.whiten else "centred floats",
            source.rows,
            source.dim,
            layout,
        )
    return compact(f"compact, {layout.codec}", source.rows, source.dim, layout, in_folder=in_folder)


def options(source: Description, *, is_in_folder: bool, in_folder: bool) -> list[Option]:
    """The flags say where the source keeps compact vectors, and where a target would."""
    count, now = source.rows, source.layout
    if now is None or now.codec == "none":
        alone = floats("leave it alone", count, source.dim)
    else:
        kept = compact("leave it alone", count, source.dim, now, in_folder=is_in_folder)
        alone = Option(kept.label, None, kept.ram, kept.disk)
    layouts = [Layout("centred"), *(Layout("original", codec) for codec in CODECS)]
    return [alone, *(offer(source, layout, in_folder=in_folder) for layout in layouts)]
