"""A collection's metadata and schema: the user's part, and ours."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.stored.records import PREFIX, to_text
from meanbit.core.checks import Metric, slices
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

DISTANCES: dict[Metric, str] = {"cosine": "cosine", "dot": "ip", "euclid": "l2"}
MARK = "meanbit:space"
PENDING = "pending"

_OURS = "meanbit:"
_CLOUD_KEYS = 32
_CLOUD_VALUE_CHARS = 256


def users_metadata(metadata: dict[str, Any] | None) -> dict[str, Any] | None:
    return {k: v for k, v in (metadata or {}).items() if not k.startswith(_OURS)} or None


def check_metadata(metadata: dict[str, Any] | None) -> None:
    for key, value in (metadata or {}).items():
        if key.startswith(_OURS):
            raise InputError(f"metadata keys that start with {_OURS!r} are meanbit's: {key!r}")
        if isinstance(value, list):
            # Chroma's own check lets a list through, and its engine then panics.
            raise InputError(f"Chroma cannot keep a list in collection metadata: {key!r}")


def marked(metadata: dict[str, Any] | None, space: Space | None, *, cloud: bool) -> dict[str, Any]:
    """The user's metadata, with the fingerprint and mean. The companion has the exact mean."""
    result = (users_metadata(metadata) or {}) | {MARK: space.fingerprint if space else PENDING}
    if space is None:
        return result
    kind = "float32" if space.dim <= 768 or np.abs(space.mean).max() > 6e4 else "float16"
    text = to_text(np.ascontiguousarray(space.mean, np.dtype(kind).newbyteorder("<")))
    parts = enumerate(slices(len(text), _CLOUD_VALUE_CHARS))
    mean = {f"{_OURS}mean:{kind}:{place:03}": text[part] for place, part in parts}
    return result if cloud and len(result) + len(mean) > _CLOUD_KEYS else result | mean


class Schema:
    """A schema as Chroma's JSON, so that an embedding function is copied without being built."""

    def __init__(self, serialized: dict[str, Any] | None) -> None:
        if not serialized:
            raise InputError("this Chroma server has no schemas. Upgrade it to 1.5 or later")
        self.json = copy.deepcopy(serialized)

    def serialize_to_json(self) -> dict[str, Any]:
        return self.json

    def _vector_configs(self) -> list[dict[str, Any]]:
        places = (self.json["keys"]["#embedding"], self.json["defaults"])
        return [place["float_list"]["vector_index"]["config"] for place in places]

    @property
    def graph(self) -> dict[str, Any]:
        return dict(self._vector_configs()[0].get("hnsw") or {})

    @property
    def embedding_function(self) -> Any:
        return self._vector_configs()[0].get("embedding_function")

    def set_graph(self, values: dict[str, Any]) -> None:
        for config in self._vector_configs():
            if config.get("hnsw"):
                config["hnsw"] |= values

    def set_distance(self, distance: str) -> None:
        for config in self._vector_configs():
            config["space"] = distance

    def leave_unindexed(self, keys: Sequence[str]) -> None:
        for key in keys:
            index = {"enabled": False, "config": {}}
            self.json["keys"][key] = {"string": {"string_inverted_index": index}}

    def drop_our_keys(self) -> None:
        keys = self.json["keys"]
        self.json["keys"] = {key: keys[key] for key in keys if not key.startswith(PREFIX)}

    def indexes(self) -> dict[str, bool]:
        """Whether each index is on: the defaults, and the keys that depart from them.

        Chroma adds a key with the default indexes to the schema when a record first uses it.
        """
        defaults = _switches(self.json["defaults"])
        found = {f"{kind} by default": on for kind, on in defaults.items()}
        for key, kinds in self.json["keys"].items():
            own = _switches(kinds).items()
            found |= {f"{kind} on {key}": on for kind, on in own if on != defaults.get(kind)}
        return found


def _switches(kinds: dict[str, Any]) -> dict[str, bool]:
    return {
        name: bool(index["enabled"])
        for indexes in kinds.values()
        for name, index in (indexes or {}).items()
        if index
    }


def users_model(model: Model, graph: dict[str, Any]) -> Model:
    """The collection as its owner made it. `graph` is what they asked of the index."""
    schema = Schema(model.serialized_schema)
    schema.drop_our_keys()
    schema.set_graph(graph)
    shown = copy.copy(model)
    shown.metadata, shown.serialized_schema = users_metadata(model.metadata), schema.json
    if hnsw := model.configuration_json.get("hnsw"):
        shown.configuration_json = model.configuration_json | {"hnsw": hnsw | graph}
    return shown
