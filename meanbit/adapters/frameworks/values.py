"""Python values in JSON, so that they come back with their types. Reading runs no stored code."""

import base64
import importlib
import io
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from meanbit.core.errors import InputError

_Way = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _write_array(value: Any) -> bytes:
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return file.getvalue()


def _read_array(content: bytes) -> Any:
    return np.load(io.BytesIO(content), allow_pickle=False)


def _write_clock(value: Any) -> list[Any]:
    return [value.isoformat(), getattr(value.tzinfo, "key", None), value.fold]


def _clock(parse: Callable[[str], Any]) -> _Way:
    def read(parts: list[Any]) -> Any:
        text, zone, fold = parts
        return parse(text).replace(fold=fold, **({"tzinfo": ZoneInfo(zone)} if zone else {}))

    return _write_clock, read


def _pandas() -> Any:
    return importlib.import_module("pandas")


_AS_TEXT = (float, complex, Decimal, Fraction, UUID, PurePosixPath, PureWindowsPath)
# For each type's name: how to turn a value into simpler ones, and back.
_WAYS: dict[str, _Way] = {
    **{kind.__name__: (str, kind) for kind in _AS_TEXT},
    **{kind.__name__: (list, kind) for kind in (tuple, set, frozenset)},
    **{kind.__name__: (lambda d: [*map(list, d.items())], kind) for kind in (dict, OrderedDict)},
    **dict.fromkeys(("PosixPath", "WindowsPath"), (str, Path)),
    "bytes": (lambda content: base64.b64encode(content).decode(), base64.b64decode),
    "bytearray": (bytes, bytearray),
    "date": (date.isoformat, date.fromisoformat),
    "time": _clock(time.fromisoformat),
    "datetime": _clock(datetime.fromisoformat),
    "timedelta": (lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    "ndarray": (_write_array, _read_array),
    "generic": (_write_array, lambda content: _read_array(content)[()]),
    "Timestamp": _clock(lambda text: _pandas().Timestamp(text)),
    "NaTType": (str, lambda _: _pandas().NaT),
    "NAType": (str, lambda _: _pandas().NA),
}
_HOMES = {"builtins", "collections", "datetime", "decimal", "fractions", "pathlib", "uuid"}
_HOMES |= {"numpy", "pandas"}


def is_json(value: Any) -> bool:
    """Whether JSON alone gives it back as it is."""
    kind = type(value)
    if kind is list:
        return all(map(is_json, value))
    if kind is dict:
        return all(type(key) is str and is_json(each) for key, each in value.items())
    return kind in (str, int, bool, type(None)) or (kind is float and math.isfinite(value))


def encode(value: Any) -> Any:
    """JSON in which every object is `{type's name: value}`."""
    kind = np.generic if isinstance(value, np.generic) else type(value)
    if kind is list:
        return list(map(encode, value))
    if kind is not dict and is_json(value):
        return value
    if kind.__name__ not in _WAYS or kind.__module__.partition(".")[0] not in _HOMES:
        raise TypeError(f"a {kind.__name__} would not come back as it is")
    return {kind.__name__: encode(_WAYS[kind.__name__][0](value))}


def decode(stored: Any) -> Any:
    if isinstance(stored, dict):
        ((name, simpler),) = stored.items()
        return _WAYS[name][1](decode(simpler))
    return list(map(decode, stored)) if isinstance(stored, list) else stored


def check_metadata(
    name: object, metadata: Mapping[Any, Any], write: Callable[[Any], object] = encode
) -> None:
    for key, value in metadata.items():
        try:
            write({key: value})
        except (RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"the metadata {key!r} of document {name!r} cannot be saved: {error}. Convert it "
                "to text, numbers, lists or dicts; in a migrated store, with the plain class"
            ) from error
