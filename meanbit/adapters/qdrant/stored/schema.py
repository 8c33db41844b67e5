"""A collection's vectors: which is the user's, how ours is configured, what the server needs."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message  # type: ignore[import-untyped]
from pydantic import BaseModel
from qdrant_client import models

from meanbit.adapters.qdrant.api import Api
from meanbit.adapters.qdrant.stored.record import BITS, KEY, Entry, Quantization, fingerprint_in
from meanbit.core.checks import Metric
from meanbit.core.codecs import SIGN_CODECS
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space

Model = TypeVar("Model", bound=BaseModel)

EDGE_TITLE = "qdrant-edge"
METRICS: dict[models.Distance, Metric] = {
    models.Distance.COSINE: "cosine",
    models.Distance.DOT: "dot",
    models.Distance.EUCLID: "euclid",
}
NEW_COLLECTION = ((1, 17), "collection metadata and insert-only writes")
ADDED_VECTOR = ((1, 18), "adding a vector to an existing collection")
TURBO = ((1, 18), "TurboQuant")
REMOVED_VECTOR = ((1, 19), "removing a vector without the risk of losing points")
NO_GRAPH: dict[str, Any] = {"m": 0, "payload_m": 0, "ef_construct": 4}
"""The graph settings of the user's vector, once the migration is finished."""


def as_model(kind: type[Model], value: Any) -> Model:
    """The client also takes dicts and, in places, gRPC messages."""
    if type(value) is kind:
        return value
    if isinstance(value, Mapping):
        return kind.model_validate(value)
    if isinstance(value, Message):
        raise InputError(
            f"an upgraded collection does not take grpc.{type(value).__name__}. "
            f"Give models.{kind.__name__}, which also works with prefer_grpc"
        )
    model: Model = value
    return model


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def all_of(*filters: Any) -> models.Filter:
    """Their conditions stay at the top level, where strict mode looks for a tenant's."""
    must, must_not = [], []
    for given in (as_model(models.Filter, each) for each in filters if each is not None):
        if not isinstance(given, models.Filter):
            must.append(given)  # An edge shard's own.
            continue
        must += as_list(given.must)
        must_not += as_list(given.must_not)
        if given.should or given.min_should:
            must.append(models.Filter(should=given.should, min_should=given.min_should))
    return models.Filter.model_construct(must=must, must_not=must_not)


def dense_vectors(config: Any) -> dict[str, models.VectorParams]:
    """`vectors_config` by name. An unnamed vector is called ""."""
    if isinstance(config, Mapping) and not isinstance(config.get("size"), int):
        return {name: as_model(models.VectorParams, each) for name, each in config.items()}
    return {} if config is None else {"": as_model(models.VectorParams, config)}


def users_vectors(config: Any) -> dict[str, models.VectorParams]:
    """As the user set them up: a graph that we dropped is shown, since our vector has its twin."""
    vectors = dense_vectors(config)
    graphs = [each.hnsw_config for name, each in vectors.items() if fingerprint_in(name)]
    return {
        name: each.model_copy(update={"hnsw_config": graphs[0]})
        if graphs and is_graphless(each)
        else each
        for name, each in vectors.items()
        if not fingerprint_in(name)
    }


def is_graphless(params: models.VectorParams) -> bool:
    graph = params.hnsw_config
    return graph is not None and all(getattr(graph, key) == NO_GRAPH[key] for key in NO_GRAPH)


def users_metadata(config: models.CollectionConfig) -> dict[str, Any]:
    stored = config.metadata or {}
    return {key: each for key, each in stored.items() if not f"{key}-".startswith(f"{KEY}-")}


def choose_vector(vectors: Mapping[str, models.VectorParams], wanted: str | None) -> str:
    """The name of the user's vector to upgrade."""
    names = [name for name, each in vectors.items() if each.multivector_config is None]
    if not names:
        raise InputError("there is no dense vector to upgrade, only sparse or multi-vectors")
    if wanted not in names and (wanted is not None or len(names) > 1):
        raise InputError(f"say which `vector` to upgrade, one of: {names}")
    name = names[0] if wanted is None else wanted
    if vectors[name].distance not in METRICS:
        raise InputError(
            f"vector {name!r} uses {vectors[name].distance.value} distance, which centring and "
            "rotation do not preserve. Use Cosine, Dot or Euclid"
        )
    return name


def check_codec(scores: str, codec: str | None) -> None:
    if codec not in SIGN_CODECS and (codec is not None or scores != "centred"):
        raise InputError(
            f"Qdrant takes the signs itself, so it cannot use codec {codec!r} for {scores} "
            'scores. Use codec "rotated"'
        )


def suited(space: Space | PendingSpace, params: models.VectorParams) -> Space | PendingSpace:
    """A stream takes the vector's metric and Qdrant's codec, unless it names its own."""
    if isinstance(space, PendingSpace):
        space = space.with_defaults(metric=METRICS[params.distance], codec="rotated")
    check_fits(space, params)
    return space


def check_fits(space: Space | PendingSpace, params: models.VectorParams) -> None:
    """Refuse a Space or PendingSpace that is not for this vector."""
    check_codec(space.scores, space.codec)
    metric = METRICS.get(params.distance)
    if (space.dim, space.metric) != (params.size, metric):
        raise InputError(
            f"the Space is for {space.dim}-d vectors under {space.metric}, but the collection's "
            f"are {params.size}-d under {metric}. Fit it with metric={metric!r} on such vectors"
        )


def needs_float32(space: Space) -> bool:
    """A distance near zero is the root of a cosine's rounding error, which float16 would show.

    So would the close scores of rows that a few columns decide.
    """
    return space.scores == "centred" and bool(space.metric == "euclid" or space.shortlist_share)


def our_params(space: Space, entry: Entry, source: models.VectorParams) -> models.VectorParams:
    return models.VectorParams(
        size=space.width,
        distance=models.Distance.DOT,
        datatype=models.Datatype.FLOAT32 if needs_float32(space) else models.Datatype.FLOAT16,
        hnsw_config=None if is_graphless(source) else source.hnsw_config,
        quantization_config=quantization_config(entry.quantization),
        on_disk=entry.quantization != "none",
    )


def quantization_config(kind: str) -> models.BinaryQuantization | models.TurboQuantization | None:
    if kind.startswith("turbo"):
        bits = models.TurboQuantBitSize(f"bits{kind[5:].replace('.', '_') or 1}")
        return models.TurboQuantization(
            turbo=models.TurboQuantQuantizationConfig(always_ram=True, bits=bits)
        )
    if kind == "binary":
        return models.BinaryQuantization(
            binary=models.BinaryQuantizationConfig(
                always_ram=True,
                encoding=models.BinaryQuantizationEncoding.ONE_BIT,
                query_encoding=models.BinaryQuantizationQueryEncoding.SCALAR8BITS,
            )
        )
    return None


def kind_of(config: object) -> Quantization | None:
    same = (kind for kind in BITS if type(quantization_config(kind)) is type(config))
    return next((kind for kind in same if BITS[kind] == code_bits(config)), None)


def code_bits(config: object) -> float:
    """Bits for each dimension under a native quantization."""
    if isinstance(config, models.ScalarQuantization):
        return 8
    if isinstance(config, models.ProductQuantization):
        return 32 / int(config.product.compression.value[1:])
    if isinstance(config, models.BinaryQuantization):
        return {"two_bits": 2, "one_and_half_bits": 1.5}.get(config.binary.encoding or "", 1)
    if isinstance(config, models.TurboQuantization):
        return float((config.turbo.bits or "bits4")[4:].replace("_", "."))
    return 0


def datatype(params: models.VectorParams) -> str:
    return "float32" if params.datatype is None else str(params.datatype.value)


def to_disk(params: models.VectorParams) -> dict[str, Any]:
    """The fields that move a vector to disk. `memory` overrides `on_disk`, but is newer."""
    return {"on_disk": True} if params.memory is None else {"memory": models.Memory.COLD}


def to_ram(params: models.VectorParams) -> dict[str, Any]:
    return {"on_disk": False} if params.memory is None else {"memory": models.Memory.CACHED}


def is_on_disk(params: models.VectorParams) -> bool:
    return bool(params.on_disk) if params.memory is None else params.memory == models.Memory.COLD


def limits_of(config: models.CollectionConfig) -> models.StrictModeConfigOutput:
    """Strict mode's limits, all None if it is off."""
    strict = config.strict_mode_config
    return strict if strict and strict.enabled else models.StrictModeConfigOutput()


def most_scanned(config: models.CollectionConfig, name: str) -> int:
    params = dense_vectors(config.params.vectors)[name]
    own = params.hnsw_config.full_scan_threshold if params.hnsw_config else None
    kilobytes = config.hnsw_config.full_scan_threshold if own is None else own
    return kilobytes * 1024 // (4 * params.size) - 1


def version_in(info: models.VersionInfo) -> tuple[int, int] | None:
    found = re.match(r"v?(\d+)\.(\d+)", info.version)
    return found and (int(found[1]), int(found[2]))


async def version_fault(api: Api, need: tuple[tuple[int, int], str]) -> str | None:
    """What to tell the user if the server is too old for this."""
    (major, minor), purpose = need
    info = await api.info()
    if info.title == EDGE_TITLE or (version_in(info) or (major, minor)) >= (major, minor):
        return None
    return (
        f"this server runs Qdrant {info.version}, and meanbit needs {major}.{minor} or later for "
        f"{purpose}. Upgrade the server"
    )


async def require_version(api: Api, need: tuple[tuple[int, int], str]) -> None:
    if fault := (await version_fault(api, need)):
        raise InputError(fault)
