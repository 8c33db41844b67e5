"""A Space as bytes. What is read is untrusted: every shape and index is proven here."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from meanbit.core import storage
from meanbit.core.checks import check_count, check_dim
from meanbit.core.codecs import codec_class
from meanbit.core.codecs.base import Codec
from meanbit.core.space.blocks import Block, block_columns
from meanbit.core.space.projection import Projection
from meanbit.core.space.settings import check_settings
from meanbit.core.space.transform import Transform
from meanbit.core.storage import Arrays, take

if TYPE_CHECKING:
    from meanbit.core.space.space import Space

VERSION = 2
_NEW_IN_2 = {"gauges", "shell", "shortlist_share", "whiten"}
MAX_BYTES = 1 << 30


def content(space: "Space") -> tuple[dict[str, Any], Arrays]:
    transform = space.transform
    settings: dict[str, Any] = {
        "metric": transform.metric,
        "scores": transform.scores,
        "codec": space.codec,
        "code_bytes": space.code_bytes,
        "sample_size": space.sample_size,
        "spread": transform.spread,
        "reach": transform.reach,
        "blocks": transform.blocks and [asdict(block) for block in transform.blocks],
        "projection": transform.projection and asdict(transform.projection),
    }
    # Left out when unset, so that a Space without them keeps its fingerprint.
    optional = {
        "shell": transform.shell and list(transform.shell),
        "shortlist_share": space.shortlist_share,
        "whiten": transform.whiten,
    }
    settings |= {name: value for name, value in optional.items() if value}
    arrays = {
        "mean": transform.mean,
        "query_mean": transform.query_mean,
        "projection": transform.axes,
        "gauges": transform.gauges,
    }
    present = {name: array for name, array in arrays.items() if array is not None}
    return settings, {**present, **(space.coder.arrays() if space.coder else {})}


def write(space: "Space") -> bytes:
    settings, arrays = content(space)
    version = 1 if _NEW_IN_2.isdisjoint({*settings, *arrays}) else VERSION
    return storage.pack("Space", version, settings, arrays)


def read(data: bytes) -> tuple[Transform, Codec | None, int, int, float]:
    settings, arrays = storage.unpack("Space", VERSION, data)
    with storage.parsing("Space"):
        transform, name = _transform(settings, arrays), settings["codec"]
        dim = transform.projection.dim if transform.projection else len(transform.mean)
        size = check_settings(dim, transform.scores, transform.metric, name, settings["code_bytes"])
        coder = None if name is None else codec_class(name).read(transform.geometry, size, arrays)
        rows = check_count("sample_size", settings["sample_size"], 1, 1 << 62)
        share = float(settings.get("shortlist_share", 0))
        if not 0 <= share <= 1:
            raise ValueError("the shortlist's share is out of range")
        return transform, coder, size, rows, share


def _transform(settings: dict[str, Any], arrays: Arrays) -> Transform:
    mean = take(arrays, "mean", np.float32, None)
    dim = check_dim(len(mean))
    blocks = tuple(Block(**block) for block in settings["blocks"] or ()) or None
    if blocks:
        block_columns(blocks, dim)
    projection = Projection(**settings["projection"]) if settings["projection"] else None
    if not (0 <= settings["spread"] < 1e31 and 0 <= settings["reach"] < 1e31):
        raise ValueError("the spread is out of range")
    shortest, longest = map(float, settings.get("shell", (0, 0)))
    if not 0 <= shortest <= longest < 1e31:
        raise ValueError("the lengths are out of range")
    width = projection.dim if projection and settings["scores"] == "centred" else dim
    return Transform(
        settings["metric"],
        settings["scores"],
        mean,
        take(arrays, "query_mean", np.float32, dim) if "query_mean" in arrays else None,
        float(settings["spread"]),
        float(settings["reach"]),
        blocks,
        projection,
        take(arrays, "projection", np.float32, projection.dim, dim) if projection else None,
        centres_codes=settings["codec"] != "binary",
        gauges=take(arrays, "gauges", np.float32, None, width) if "gauges" in arrays else None,
        shell=(shortest, longest) if longest else None,
        whiten=settings.get("whiten") is True,
    )
