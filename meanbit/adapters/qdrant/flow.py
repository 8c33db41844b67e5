"""Client logic written once, as generators that yield the calls they need and receive replies."""

import asyncio
import inspect
import time
from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Call: TypeAlias = tuple[str, dict[str, Any]]
"""A method of `QdrantClient`, and its keyword arguments."""
Flow: TypeAlias = Generator[Call, Any, T]
PAUSE = "pause"
"""In place of a method: wait for `delay` seconds."""


def call(method: str, collection: str, /, **arguments: Any) -> Call:
    return method, {"collection_name": collection, **arguments}


def _sleep(delay: float) -> None:
    time.sleep(delay)


def run(client: Any, flow: Flow[T]) -> T:
    try:
        method, arguments = next(flow)
        while True:
            try:
                reply = (_sleep if method is PAUSE else getattr(client, method))(**arguments)
            except Exception as error:
                method, arguments = flow.throw(error)
            else:
                method, arguments = flow.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def run_async(client: Any, flow: Flow[T]) -> T:
    try:
        method, arguments = next(flow)
        while True:
            try:
                reply = (asyncio.sleep if method is PAUSE else getattr(client, method))(**arguments)
                if inspect.isawaitable(reply):
                    reply = await reply
            except Exception as error:
                method, arguments = flow.throw(error)
            else:
                method, arguments = flow.send(reply)
    except StopIteration as stop:
        result: T = stop.value
        return result
