"""A Space as bytes. What is read is untrusted: every shape and index is proven here."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from meanbit.core import storage
from meanbit.core.blocks import Block, block_columns
from meanbit.core.checks import check_count, check_dim
from meanbit.core.codecs import codec_class
from meanbit.core.codecs.base import Codec
from meanbit.core.frame import Frame
from meanbit.core.projection import Projection
from meanbit.core.settings import check_settings
from meanbit.core.storage import Arrays, take

if TYPE_CHECKING:
    from meanbit.core.space import Space

VERSION = 1
MAX_BYTES = 1 << 30


def content(space: "Space") -> tuple[dict[str, Any], Arrays]:
    frame = space.frame
    settings = {
        "metric": frame.metric,
        "scores": frame.scores,
        "codec": space.codec,
        "code_bytes": space.code_bytes,
        "sample_size": space.sample_size,
        "spread": frame.spread,
        "reach": frame.reach,
        "blocks": frame.blocks and [asdict(block) for block in frame.blocks],
        "projection": frame.projection and asdict(frame.projection),
    }
    # Left out when unset, so that a Space without them keeps its fingerprint.
    optional = {
        "shell": frame.shell and list(frame.shell),
        "shortlist_share": space.shortlist_share,
    }
    settings |= {name: value for name, value in optional.items() if value}
    arrays = {
        "mean": frame.mean,
        "query_mean": frame.query_mean,
        "projection": frame.axes,
        "gauges": frame.gauges,
    }
    present = {name: array for name, array in arrays.items() if array is not None}
    return settings, {**present, **(space.coder.arrays() if space.coder else {})}


def write(space: "Space") -> bytes:
    return storage.pack("Space", VERSION, *content(space))


def read(data: bytes) -> tuple[Frame, Codec | None, int, int, float]:
    settings, arrays = storage.unpack("Space", VERSION, data)
    with storage.parsing("Space"):
        frame, name = _frame(settings, arrays), settings["codec"]
        dim = frame.projection.dim if frame.projection else len(frame.mean)
        size = check_settings(dim, frame.scores, frame.metric, name, settings["code_bytes"])
        coder = None if name is None else codec_class(name).read(frame.geometry, size, arrays)
        rows = check_count("sample_size", settings["sample_size"], 1, 1 << 62)
        share = float(settings.get("shortlist_share", 0))
        if not 0 <= share <= 1:
            raise ValueError("the shortlist's share is out of range")
        return frame, coder, size, rows, share


def _frame(settings: dict[str, Any], arrays: Arrays) -> Frame:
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
    return Frame(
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
    )
