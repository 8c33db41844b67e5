"""Create an upgraded collection whole or not at all: build a hidden draft, then rename it."""

import secrets
from contextlib import suppress
from typing import Any
from uuid import UUID

import numpy as np
from chromadb.errors import ChromaError, NotFoundError
from chromadb.types import Collection as Model

from meanbit.adapters.chroma.api import CLOUD_DIMENSIONS, Api, RawCollection, Write
from meanbit.adapters.chroma.stored import vector_folders
from meanbit.adapters.chroma.stored.companion import (
    Companion,
    Origin,
    companion_name,
    companions_owner,
)
from meanbit.adapters.chroma.stored.notes import TINY_GRAPH
from meanbit.adapters.chroma.stored.records import CentredForm, CompactForm, Form, SealedForm
from meanbit.adapters.chroma.stored.settings import DISTANCES, Schema, marked
from meanbit.core.errors import InputError
from meanbit.core.space.pending import PendingSpace
from meanbit.core.space.space import Space


def draft_name() -> str:
    return f"meanbit-draft-{secrets.token_hex(16)}"


def form_for(plan: Space | PendingSpace, *, in_folder: bool = False) -> Form:
    space = plan if isinstance(plan, Space) else None
    if plan.codec is not None:
        return (SealedForm if in_folder else CompactForm)(plan.dim, space)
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
    *,
    servable: bool,
) -> Model | None:
    """The new collection, or None if another client took the name first."""
    root = None if servable or plan.codec is None else vector_folders.root_of(api)
    form = form_for(plan, in_folder=root is not None)
    if api.cloud and form.width > CLOUD_DIMENSIONS:
        raise InputError(
            f"centred records take {form.width:,} dimensions here, and Chroma Cloud allows "
            f"{CLOUD_DIMENSIONS:,}. Fit the Space with a codec or a projection"
        )
    graph = {key: value for key, value in schema.graph.items() if key in TINY_GRAPH}
    schema.set_distance(DISTANCES[plan.metric])
    if root is None:
        schema.leave_unindexed(form.packing.keys)
    if plan.codec is not None:
        schema.set_graph(TINY_GRAPH)
    await discard(api, draft)
    model: Model = await api.call("create_collection", name=draft, schema=schema)
    try:
        # An update of a missing id stores nothing, but fixes the dimension.
        pin = [np.ones(form.width, np.float32)]
        await RawCollection(api, model.id).write(Write.UPDATE, ids=["none"], embeddings=pin)
        companion = await Companion.make(api, companion_name(model.id))
        pending = None if isinstance(plan, Space) else plan
        await companion.write_origin(Origin(pending, graph, in_folder=root is not None))
        if root is not None:
            # The index's compiler is slow to import, and other layouts may never need it.
            from meanbit.adapters.chroma.layouts.compact.in_folder.files import VectorFiles

            VectorFiles.create(root / str(model.id), plan)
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
    """Delete a collection and what we keep for it, if it exists."""
    if model := await api.find(name):
        await api.drop(name)
        await discard_remains(api, model.id)


async def discard_remains(api: Api, identity: UUID) -> None:
    """Of a collection that has been deleted. The companion goes last, as it leads to the rest."""
    vector_folders.remove(api, identity)
    await api.drop(companion_name(identity))


async def discard_orphans(api: Api) -> None:
    """The vectors of collections that an unwrapped client deleted, or a crash left half deleted."""
    if (root := vector_folders.root_of(api)) is None or not root.is_dir():
        return
    models, folders = await api.models(), {path.name for path in root.iterdir()}
    folders.difference_update(str(model.id) for model in models)
    for identity in filter(None, (companions_owner(model.name) for model in models)):
        try:
            if str(identity) in folders:
                # A listing may miss a collection while others are deleted.
                await api.call("get_collection_by_id", collection_id=identity)
        except NotFoundError:
            await discard_remains(api, identity)
