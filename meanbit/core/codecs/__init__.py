"""The codecs, by name. Each loads on demand, since only `allocated` needs the compiler."""

import importlib

from meanbit.core.codecs.base import Codec

_CLASSES = {
    "binary": ("signs", "Binary"),
    "binary-centred": ("signs", "BinaryCentred"),
    "rotated": ("rotated", "Rotated"),
    "allocated": ("allocated", "Allocated"),
}
CODECS = tuple(_CLASSES)
SIGN_CODECS = ("binary", "binary-centred", "rotated")


def codec_class(name: str) -> type[Codec]:
    module, attribute = _CLASSES[name]
    found: type[Codec] = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    return found
