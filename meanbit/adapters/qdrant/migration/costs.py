"""The ways to run a Qdrant collection, and what each costs in RAM and on disk."""

from qdrant_client import models

from meanbit.adapters.contract import Capabilities, Description, Layout, Option
from meanbit.adapters.qdrant.migration.collection import QdrantCollection
from meanbit.adapters.qdrant.stored import schema
from meanbit.adapters.qdrant.stored.record import BITS

_BITS = {"float32": 32, "float16": 16, "uint8": 8, "turbo4": 4, "turbo8": 8, "turbo16": 16}
_MANY_ROWS = 50_000
_BINARY_SETTING = (
    "update_collection(NAME, quantization_config=BinaryQuantization(binary="
    "BinaryQuantizationConfig(always_ram=True{}))), with the vector on_disk=True"
)


CAPABILITIES = Capabilities("Qdrant", ("rotated", "binary-centred", "binary"), indexes=tuple(BITS))


def params_of(source: Description) -> models.VectorParams:
    if isinstance(source.details, QdrantCollection):
        return source.details.params
    distance = next(name for name, metric in schema.METRICS.items() if metric == source.metric)
    return models.VectorParams(size=source.dim, distance=distance)


class Costs:
    """Bytes for the whole collection. Payloads and other vectors are left out."""

    def __init__(self, source: Description, is_local: bool) -> None:
        self.source, self.rows, self.is_local = source, source.rows, is_local
        params = self.params = params_of(source)
        config = source.details.config if isinstance(source.details, QdrantCollection) else None
        self.originals = self.rows * source.dim * _BITS[schema.datatype(params)] // 8
        own = params.hnsw_config.m if params.hnsw_config else None
        links = (config.hnsw_config.m if config else 16) if own is None else own
        # The lowest level has twice `m` links of four bytes, before Qdrant compresses them.
        self.graph = 0 if is_local else self.rows * 8 * links
        quantization = params.quantization_config or (config and config.quantization_config)
        self.native_codes = int(self.rows * source.dim * schema.code_bits(quantization) / 8)

    def signs(self, width: int) -> int:
        return self.rows * 16 * -(-width // 128)

    def as_it_is(self) -> Option:
        source, label = self.source, "leave it alone"
        if source.layout is not None:
            now = self.upgraded(source.layout, in_place=True)
            return Option(label, None, now.ram, now.disk, now.scan, source.layout.codec)
        disk = {"codes": self.native_codes, "graph": self.graph, "originals": self.originals}
        ram = disk | {"originals": 0 if schema.is_on_disk(self.params) else self.originals}
        return Option(label, None, ram, disk)

    def native(self, *, graded: bool) -> Option:
        disk = {
            "codes": self.signs(self.source.dim),
            "graph": self.graph,
            "originals": self.originals,
        }
        return Option(
            "Qdrant's binary quantization" + (", 8-bit query" if graded else ""),
            None,
            disk | {"originals": 0},
            disk,
            scan="codes" if graded else "hamming",
            native_codec="binary",
            setting=_BINARY_SETTING.format(', query_encoding="scalar8bits"' if graded else ""),
        )

    def upgraded(self, layout: Layout, *, in_place: bool) -> Option:
        source, floats = self.source, layout.codec == "none"
        euclid, centred = source.metric == "euclid", layout.scores == "centred"
        width = source.dim + (euclid and not centred)
        added = self.rows * width * (4 if euclid and centred else 2)
        disk = {
            "codes": self.native_codes + (0 if floats else self.signs(width)),
            "side data": added,
            "graph": 2 * self.graph,
            "originals": self.originals,
        }
        ram = disk | {"originals": 0, "side data": added if floats else 0}
        if self.is_local:
            disk = ram = {"side data": self.rows * width * 4, "originals": self.originals}
        return Option(
            "centred floats" if floats else f"{layout.codec} codes",
            layout,
            ram,
            disk,
            scan="exact" if floats else "codes",
            notices=self._notices(layout, in_place),
        )

    def _notices(self, layout: Layout, in_place: bool) -> list[str]:
        notices = [
            "Deploy wrap(client) before the migration. It changes nothing on a plain collection.",
            "Disk use grows: Qdrant keeps the original vector, and ours is stored beside it.",
            "Unwrapped clients get a dict of vectors that includes ours, and search the original "
            "vector from disk. What they upsert is still found. Their update_vectors leaves our "
            "vector stale until the next migrate.",
        ]
        if self.rows >= _MANY_ROWS:
            notices.append(
                "Each search also passes over every point, to find any that an unwrapped client "
                "wrote, and at this size that is most of its time. Once every writer is wrapped, "
                "run repair(client, NAME) and use wrap(client, unwrapped_writers=False)."
            )
        if layout.scores == "centred":
            notices.append("Unwrapped clients keep getting the original scores.")
        if self.is_local:
            notices.append(
                "Local mode searches exactly and keeps every vector in RAM, so codes save nothing "
                "there. It also refuses an unwrapped client's unnamed vectors from then on."
            )
        if not in_place:
            notices.append("The source stays until you delete it, so both are stored for a time.")
        return notices


def options(source: Description, is_local: bool) -> list[Option]:
    costs = Costs(source, is_local)
    layouts = [Layout("centred"), Layout("original", "binary-centred"), Layout("original")]
    native = [] if is_local or source.layout else [False, True]
    return [
        costs.as_it_is(),
        *(costs.native(graded=graded) for graded in native),
        *(costs.upgraded(each.completed(CAPABILITIES), in_place=False) for each in layouts),
    ]
