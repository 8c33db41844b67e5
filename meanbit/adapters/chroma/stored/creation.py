"""Create an upgraded collection whole or not at all: build a hidden draft, then rename it."""

import secrets
from contextlib import suppress
from typing import Any

import numpy as np
from chromadb.errors import ChromaError
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import Api, RawCollection, Write
from meanbit.adapters.chroma.stored.companion import Companion, Origin, companion_name
from meanbit.adapters.chroma.stored.notes import TINY_GRAPH
from meanbit.adapters.chroma.stored.records import CentredForm, CompactForm, Form
from meanbit.adapters.chroma.stored.settings import DISTANCES, Schema, marked
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space


def draft_name() -> str:
    return f"meanbit-draft-{secrets.token_hex(16)}"


def form_for(plan: Space | PendingSpace) -> Form:
    space = plan if isinstance(plan, Space) else None
    if plan.codec is not None:
        return CompactForm(plan.dim, space)
    if plan.scores != "centred":
        raise InputError("a Space with original scores and no codec changes nothing. Give a codec")
    return CentredForm(plan.dim, space)


async def create(
    api: Api,
    name: str,
    plan: Space | PendingSpace,
    schema: Schema,
    metadata: dict[str, Any] | None,
    draft: str,
) -> Model | None:
    """The new collection, or None if another client took the name first."""
    form = form_for(plan)
    graph = {key: value for key, value in schema.graph.items() if key in TINY_GRAPH}
    schema.set_distance(DISTANCES[plan.metric])
    schema.leave_unindexed(form.packing.keys)
    if isinstance(form, CompactForm):
        schema.set_graph(TINY_GRAPH)
    await discard(api, draft)
    model: Model = await api.call("create_collection", name=draft, schema=schema)
    try:
        # An update of a missing id stores nothing, but fixes the dimension.
        pin = [np.ones(form.width, np.float32)]
        await RawCollection(api, model.id).write(Write.UPDATE, ids=["none"], embeddings=pin)
        companion = await Companion.make(api, companion_name(model.id))
        await companion.write_origin(Origin(None if isinstance(plan, Space) else plan, graph))
        if form.space is not None:
            await companion.publish(form.space)
        metadata = marked(metadata, form.space, cloud=api.cloud)
        await api.modify(model.id, new_name=name, new_metadata=metadata)
    except Exception as error:
        with suppress(Exception):
            await discard(api, draft)
        if isinstance(error, ChromaError) and await api.find(name):
            return None
        raise
    return await api.find(name)


async def discard(api: Api, name: str) -> None:
    """Delete a collection and its companion, if they exist."""
    if model := await api.find(name):
        await api.drop(name)
        await api.drop(companion_name(model.id))
