"""The ways in which a backend can store a collection, and what each costs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from meanbit.core.checks import Floats, Ids, Scores, check_choice, check_count
from meanbit.core.codecs import SIGN_CODECS
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space

RUNTIME = {"meanbit's compiler": 130_000_000}
"""What a process takes for scanning codes itself, however few."""
FIXED_PARTS = ("program", *RUNTIME)
"""Those of `Option.ram` that do not depend on the collection."""


class Capabilities(NamedTuple):
    """What a backend takes in a Layout. The first of each is its default."""

    backend: str
    codecs: tuple[str, ...]
    rescores: tuple[str, ...] = ("float32",)
    indexes: tuple[str, ...] = ()
    """Indexes or quantizations of its own that can hold our sign codes."""
    most_copies: int = 1


@dataclass(frozen=True)
class Layout:
    """How a target is stored. In a request, None leaves the choice to the backend."""

    scores: Scores
    codec: str | None = None
    """A codec's name, or "none" for centred floats."""
    code_bytes: int | None = None
    rescore: str | None = None
    """Either "float32", "float16", "int8" or "none"."""
    index: str | None = None
    whiten: bool | None = None
    copies: int | None = None
    """Of each code. A complete layout has None for one, as it has for no whitening."""

    def completed(self, able: Capabilities) -> "Layout":
        """With a codec and a rescore type, or an error for choices that do not go together."""
        if self.index and not able.indexes:
            raise InputError(f"{able.backend} builds its own index. Leave `index` out")
        usual = "rotated" if self.index else "none" if self.scores == "centred" else able.codecs[0]
        codec, rescore = self.codec or usual, self.rescore or able.rescores[0]
        check_choice("`index`", self.index, (None, *able.indexes))
        check_choice(f"on {able.backend}, `codec`", codec, (*able.codecs, "none"))
        check_choice(f"on {able.backend}, `rescore`", rescore, able.rescores)
        if self.index and codec not in SIGN_CODECS:
            raise InputError(
                f"`index={self.index}` compares sign bits, so it cannot hold `codec={codec}`. "
                "Choose `codec=rotated` or binary-centred, or leave `index` out"
            )
        if self.index and rescore == "none":
            raise InputError(
                f"`index={self.index}` gives Hamming distances, and needs rescoring to give "
                "scores. Choose `rescore=int8`, or leave `index` out"
            )
        if codec == "none" and self.scores == "original":
            raise InputError("`scores=original` with `codec=none` changes nothing. Choose a codec")
        if codec == "none" and (self.code_bytes is not None or rescore != "float32"):
            raise InputError("`code_bytes` and `rescore` apply to codes. Choose a `codec`")
        if self.whiten and self.scores != "centred":
            raise InputError("whitening changes the scores, so it needs `scores=centred`")
        copies = check_count("`copies`", 1 if self.copies is None else self.copies, 1, 2)
        if copies > able.most_copies or (copies > 1 and (self.index or "none" in (codec, rescore))):
            raise InputError("`copies` applies to a FAISS target's rescored codes. Leave it out")
        extras = self.whiten or None, copies if copies > 1 else None
        return Layout(self.scores, codec, self.code_bytes, rescore, self.index, *extras)

    @staticmethod
    def of(space: Space, rescore: str, index: str | None = None, copies: int = 1) -> "Layout":
        size, extras = (
            space.code_bytes or None,
            (space.whiten or None, copies if copies > 1 else None),
        )
        return Layout(space.scores, space.codec or "none", size, rescore, index, *extras)


TrialSearch = Callable[[Floats, int, int], tuple[Ids, float]]
"""From original queries, k and candidates: the rows found, padded with -1, and the seconds."""
Trial = Callable[[Space | None, Floats], AbstractContextManager[TrialSearch]]
"""Puts original vectors into a temporary index on the backend's own engine."""


@dataclass(frozen=True)
class Option:
    """One way to run a collection, and its cost. `layout` is None if it needs no migration."""

    label: str
    layout: Layout | None
    ram: Mapping[str, int]
    """Bytes for the whole process by part: "program", "codes", "graph", "originals" and so on.

    Leave out the Space's shared matrix, which the plan adds.
    """
    disk: Mapping[str, int]
    scan: Literal["exact", "codes", "hamming"] = "exact"
    """How candidates are ranked: by floats, a float query against codes, or bits against bits."""
    native_codec: str | None = None
    """For a native setting: our codec that models it ("binary" for raw signs), if one does."""
    setting: str = ""
    """For a native setting: the change to make."""
    notices: Sequence[str] = ()
    """What unwrapped clients will notice, and what to deploy or pause first."""
    max_candidates: int = 2000
    """The most candidates that a search in this layout may sensibly rescore."""
    query_mean: bool = True
    """Whether the layout can give queries a mean of their own."""
    trial: Trial | None = None
    """With it, recall and time are measured, and not modelled."""
    bits: float = 1
    """In a code, for each dimension. Native settings and ours are compared at the same number."""
    searching: Callable[[int, int], str] | None = None
    """For a native setting: the arguments of a search, given its candidates and its k."""
    finished: Mapping[str, int] = field(default_factory=dict)
    """The parts of `ram` and `disk` that `finish` frees."""
    scans_itself: bool = False
    """Whether our own `Index` searches it."""
    looked_up: Literal["hits", "candidates"] = "hits"
    """The records that a search gets from the store, if the codes are scanned by us."""


@dataclass(frozen=True)
class Check:
    """One precondition, such as the server's version or our rights. None: cannot be known."""

    name: str
    ok: bool | None
    detail: str


class Assessment(NamedTuple):
    """What a store says of a migration before it begins."""

    options: list[Option]
    """First "leave it alone", then native settings, centred floats and each codec."""
    checks: Sequence[Check] = ()
    targets: Iterable[str] | None = None
    """Endless values for `Store.destination`, best first. None: NAME-v2, NAME-v3 and so on."""
