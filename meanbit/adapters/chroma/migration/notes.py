"""A migration's notes: a hidden collection for each target."""

from collections.abc import Mapping, Sequence

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.chroma.migration.access import Access
from meanbit.adapters.chroma.stored.notes import HiddenTexts, notes_name
from meanbit.adapters.chroma.stored.renames import FAMILIES
from meanbit.adapters.contract import Notes
from meanbit.adapters.keyvalue import KeyValue


class ChromaNotes(Notes):
    def __init__(self, access: Access) -> None:
        self._access = access
        self._by_target: dict[str, _TargetNotes] = {}

    def of(self, to: str) -> KeyValue:
        return self._by_target.setdefault(to, _TargetNotes(self._access, to))

    def targets(self, near: str = "") -> list[str]:
        subjects = ((each.name, (each.metadata or {}).get("to")) for each in self._access.models())
        return [to for name, to in subjects if isinstance(to, str) and name == notes_name(to)]

    def tidy(self, to: str) -> None:
        api = self._access.api_to_write
        self._by_target.pop(to, None)
        if self.targets() == [to]:
            run_blocking(api.drop(FAMILIES))
        run_blocking(api.drop(notes_name(to)))


class _TargetNotes(KeyValue):
    """A hidden collection, which the first write makes."""

    max_text = HiddenTexts.max_text

    def __init__(self, access: Access, to: str) -> None:
        self._access, self._to = access, to
        self._texts: HiddenTexts | None = None

    async def _found(self) -> HiddenTexts | None:
        if self._texts is None and not self._access.unborn:
            self._texts = await HiddenTexts.find(self._access.api, notes_name(self._to))
        return self._texts

    async def read(self, keys: Sequence[str]) -> dict[str, str]:
        return await hidden.read(keys) if (hidden := await self._found()) else {}

    async def write(self, texts: Mapping[str, str], *, replace: bool = True) -> None:
        api, to = self._access.api_to_write, self._to
        hidden = await self._found() or await HiddenTexts.make(api, notes_name(to), {"to": to})
        await hidden.write(texts, replace=replace)

    async def delete(self, keys: Sequence[str]) -> None:
        if self._access.api_to_write and (hidden := await self._found()):
            await hidden.delete(keys)
