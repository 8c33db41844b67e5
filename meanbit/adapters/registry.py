"""Which adapter serves a STORE address or a client. Adapters are imported on first use.

Each module named here has these functions:

    open_store(address: str, *, write: bool) -> Store    # the whole address, scheme included
    store_of(client: Any) -> Store                       # a plain or wrapped client
    open_target(address: str, *, write: bool) -> tuple[Store, str]    # for a move; may be new

With `write=False` the store must be left byte for byte as it was. An address that does not exist
is an InputError, never a new empty store.
"""

import importlib
import os
from typing import Any, NamedTuple

from meanbit.adapters.contract import Store
from meanbit.core.errors import InputError


class Backend(NamedTuple):
    module: str
    schemes: tuple[str, ...]
    client_packages: tuple[str, ...]


FILES = Backend("meanbit.adapters.faiss.migration.store", ("faiss",), ("faiss", "numpy"))
BACKENDS = (
    Backend(
        "meanbit.adapters.qdrant.migration.store",
        ("qdrant", "edge"),
        ("qdrant_client", "qdrant_edge"),
    ),
    Backend("meanbit.adapters.chroma.migration.store", ("chroma",), ("chromadb",)),
    FILES,
)


def has_scheme(address: str) -> bool:
    """Whether this names a store by its scheme, and not a file or a collection."""
    return _by_scheme(address) is not None


def open_store(store: Any, *, write: bool = False) -> Store:
    """The Store for an address, a path or a client. The caller closes it."""
    if isinstance(store, str | os.PathLike):
        address = os.fsdecode(store)
        backend = _by_scheme(address)
        if backend is None and "://" in address:
            # The address is not repeated, since a URL can hold a password.
            schemes = ", ".join(f"{scheme}:" for each in BACKENDS[:-1] for scheme in each.schemes)
            raise InputError(f"put the kind of store before the URL, one of: {schemes}")
        module = importlib.import_module((backend or FILES).module)
        opened: Store = module.open_store(address, write=write)
    else:
        opened = importlib.import_module(_by_client(store).module).store_of(store)
    return opened


def for_several_steps(store: Any) -> Any:
    """`store`, or if it is a file, its Store: that holds nothing open, and parses text once."""
    is_file = isinstance(store, str | os.PathLike) and not has_scheme(os.fsdecode(store))
    return open_store(store) if is_file else store


def open_target(address: str, *, write: bool) -> tuple[Store, str]:
    """The store that a move goes to, and the target's name there if the address gives one."""
    backend = _by_scheme(address)
    assert backend is not None
    opened: tuple[Store, str] = importlib.import_module(backend.module).open_target(
        address, write=write
    )
    return opened


def as_target(store: Any, to: str) -> str:
    """`to`, with its scheme if it is a path for FAISS and the source is a database."""
    if isinstance(store, str | os.PathLike):
        backend, is_shard = _by_scheme(os.fsdecode(store)) or FILES, str(store).startswith("edge:")
    else:
        backend, is_shard = _by_client(store), type(store).__name__.endswith("Shard")
    if backend is FILES:
        return to.removeprefix("faiss:")
    is_path = (os.sep in to and not is_shard) or to.endswith(".upgraded")
    return f"faiss:{to}" if is_path and ":" not in to.partition(os.sep)[0] else to


def _by_scheme(address: str) -> Backend | None:
    scheme, colon, _ = address.partition(":")
    return next((backend for backend in BACKENDS if colon and scheme in backend.schemes), None)


def _by_client(client: Any) -> Backend:
    for kind in type(client).__mro__:
        for backend in BACKENDS:
            packages = (backend.module.removesuffix(".migration.store"), *backend.client_packages)
            if any(f"{kind.__module__}.".startswith(f"{package}.") for package in packages):
                return backend
    raise InputError(
        f"a {type(client).__name__} is not a store. Give a supported client or a STORE address"
    )
