"""The ways to run a Qdrant collection, and what each costs in RAM and on disk."""

import math
from functools import partial
from typing import Any, cast

from qdrant_client import models

from meanbit.adapters.contract import Capabilities, Description, Layout, Option
from meanbit.adapters.contract.layout import Trial
from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.migration.collection import QdrantCollection
from meanbit.adapters.qdrant.migration.quantization import TRIAL_ROWS, can_try, tried
from meanbit.adapters.qdrant.stored import barriers, schema
from meanbit.adapters.qdrant.stored.record import BITS, Quantization, graph_width

_BITS = {"float32": 32, "float16": 16, "uint8": 8, "turbo4": 4, "turbo8": 8, "turbo16": 16}
_WIDER = [kind for kind, bits in BITS.items() if bits > 1]
# What a process takes that holds a shard, and what the client's models add once it is wrapped.
_PROGRAM, _WRAPPER = {"program": 100_000_000}, {"meanbit's wrapper": 70_000_000}
CAPABILITIES = Capabilities("Qdrant", ("rotated", "binary-centred", "binary"), indexes=tuple(BITS))


def params_of(source: Description) -> models.VectorParams:
    if isinstance(source.details, QdrantCollection):
        return source.details.params
    distance = next(name for name, metric in schema.METRICS.items() if metric == source.metric)
    return models.VectorParams(size=source.dim, distance=distance)


class Costs:
    """Bytes for the whole collection. Payloads and other vectors are left out."""

    def __init__(self, source: Description, api: Api) -> None:
        self.source, self.rows, self.is_local = source, source.rows, (is_local := api.is_local)
        params = self.params = params_of(source)
        config = source.details.config if isinstance(source.details, QdrantCollection) else None
        self.originals = self.rows * source.dim * _BITS[schema.datatype(params)] // 8
        own = params.hnsw_config.m if params.hnsw_config else None
        links = (config.hnsw_config.m if config else 16) if own is None else own
        # The lowest level has twice `m` links of four bytes, before Qdrant compresses them.
        self.graph = 0 if is_local else self.rows * 8 * links
        quantization = params.quantization_config or (config and config.quantization_config)
        graph = config.hnsw_config.model_dump(include={"ef_construct"}) if config else {}
        # However few its rows, a trial walks the graph.
        self.tried_graph = models.HnswConfigDiff(**graph, m=links, full_scan_threshold=10)
        self.tries = not is_local and self.rows >= TRIAL_ROWS and can_try()
        self.on_server = barriers.is_server(api)
        self.on_edge = not hasattr(api.client, "init_options")
        self.program = {} if self.on_server else _PROGRAM
        self.native_codes = int(self.rows * source.dim * schema.code_bits(quantization) / 8)

    def codes(self, kind: Any, width: int) -> int:
        if kind in (None, "binary"):
            return self.rows * 16 * -(-width // 128)
        return self.rows * (math.ceil(width * BITS[kind] / 8) + 4)

    def logged(self, disk: dict[str, int]) -> dict[str, int]:
        """An edge shard's log keeps every vector that was written."""
        written = disk["originals"] + disk.get("side data", 0)
        return disk | {"write log": written} if self.on_edge else disk

    def trial(self, kind: str | None) -> Trial | None:
        return partial(tried, kind, self.source.metric, self.tried_graph) if self.tries else None

    def as_it_is(self) -> Option:
        source, label = self.source, "leave it alone"
        if source.layout is not None:
            now = self.upgraded(source.layout, in_place=True)
            return Option(label, None, now.ram, now.disk, now.scan, source.layout.codec)
        disk = {"codes": self.native_codes, "graph": self.graph, "originals": self.originals}
        ram = (
            self.program
            | disk
            | {"originals": 0 if schema.is_on_disk(self.params) else self.originals}
        )
        return Option(label, None, ram, self.logged(disk))

    def native(self, kind: Quantization) -> Option:
        codes = self.codes(kind, self.source.dim)
        disk = {"codes": codes, "graph": self.graph, "originals": self.originals}
        return Option(
            f"Qdrant's {_label(kind)}",
            None,
            self.program | disk | {"originals": 0},
            self.logged(disk),
            scan="codes",
            native_codec="binary" if kind == "binary" else None,
            setting=(self._edge_setting if self.on_edge else self._setting)(kind),
            trial=self.trial(kind),
            bits=BITS[kind],
            searching=partial(self._searching, kind),
        )

    def _searching(self, kind: Quantization, candidates: int, k: int) -> str:
        argument, module = ("params", "") if self.on_edge else ("search_params", "models.")
        oversampling, width = math.ceil(10 * candidates / k) / 10, graph_width(kind, candidates)
        codes = f"{module}QuantizationSearchParams(rescore=True, {oversampling=})"
        wider = f", hnsw_ef={width}" if width else ""
        return f"{argument}={module}SearchParams(quantization={codes}{wider})"

    def _setting(self, kind: Quantization) -> str:
        codes = schema.quantization_config(kind)
        assert codes is not None
        change = {**schema.to_disk(self.params), "quantization_config": codes}
        fields = models.VectorParamsDiff(**change).model_dump(mode="json", exclude_none=True)
        listed = ", ".join(f"{name}={value!r}" for name, value in fields.items())
        vectors = f"{{{self.source.vector or ''!r}: models.VectorParamsDiff({listed})}}"
        return f"client.update_collection({self.source.name!r}, vectors_config={vectors})"

    def _edge_setting(self, kind: Quantization) -> str:
        size = f"{BITS[kind]:g}".replace(".", "_")
        codes = f"TurboQuantQuantizationConfig(always_ram=True, bits=TurboQuantBitSize.Bits{size})"
        if kind == "binary":
            query = "query_encoding=BinaryQuantizationQueryEncoding.Scalar8Bits"
            codes = f"BinaryQuantizationConfig(always_ram=True, {query})"
        return (
            f"Add on_disk=True, quantization_config={codes} to the vector's EdgeVectorParams, and "
            "call EdgeShard.load(path, config).optimize()"
        )

    def upgraded(self, layout: Layout, *, in_place: bool, compared: bool = False) -> Option:
        """Our 1-bit codes have a model, so they are tried only to be `compared` with others."""
        source, floats = self.source, layout.codec == "none"
        euclid, centred = source.metric == "euclid", layout.scores == "centred"
        width = source.dim + (euclid and not centred)
        added = (
            self.rows * width * (4 if (euclid and centred) or (in_place and self.on_server) else 2)
        )
        wide = layout.index in _WIDER
        finished = in_place and source.layout is not None and self._is_finished()
        disk = {
            "codes": self.native_codes + (0 if floats else self.codes(layout.index, width)),
            "side data": added,
            "graph": self.graph,
            "second graph": 0 if finished else self.graph,
            "originals": self.originals,
        }
        ram = disk | {"originals": 0, "side data": added if floats else 0}
        if self.is_local:
            disk = ram = {"side data": self.rows * width * 4, "originals": self.originals}
        return Option(
            f"{'whitened' if layout.whiten else 'centred'} floats"
            if floats
            else f"{layout.codec} codes" + wide * f", {_label(layout.index)}",
            layout,
            self.program | (_WRAPPER if self.on_edge else {}) | ram,
            self.logged(disk),
            scan="exact" if floats else "codes",
            notices=self._notices(layout, in_place),
            trial=self.trial(layout.index) if (wide or compared) and not centred else None,
            bits=BITS.get(cast(Quantization, layout.index), 1),
            finished={} if self.is_local or finished else {"second graph": self.graph},
        )

    def _is_finished(self) -> bool:
        vectors = schema.dense_vectors(self.source.details.config.params.vectors)
        return any(map(schema.is_graphless, vectors.values()))

    def _notices(self, layout: Layout, in_place: bool) -> list[str]:
        notices = [
            "Deploy wrap(client) before the migration. It changes nothing on a plain collection.",
            "Disk use grows: Qdrant keeps the original vector, and ours is stored beside it.",
            "Unwrapped clients get a dict of vectors that includes ours, and search the original "
            "vector from disk. What they upsert is still found. Their update_vectors leaves our "
            "vector stale until the next migrate.",
        ]
        if not (self.is_local or can_try()):
            notices.append(
                "TurboQuant was not tried, and may do as well without meanbit. For that, run: "
                'pip install ".[qdrant]"'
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


def options(source: Description, api: Api) -> list[Option]:
    costs, own = Costs(source, api), source.details
    # A model leaves out the graph's misses, so it is not set beside trials.
    others = [Layout("original", index=kind) for kind in _WIDER]
    others = others if costs.tries else [Layout("original", "binary-centred")]
    in_place = costs.on_server and isinstance(own, QdrantCollection) and own.in_place is not None
    return [
        costs.as_it_is(),
        *(costs.native(kind) for kind in BITS if not (api.is_local or source.layout)),
        *(
            costs.upgraded(each.completed(CAPABILITIES), in_place=in_place, compared=True)
            for each in (Layout("centred"), Layout("original"), *others)
        ),
    ]


def _label(kind: Any) -> str:
    if kind in (None, "binary"):
        return "binary quantization, 8-bit query"
    return f"TurboQuant {BITS[kind]:g}-bit"
