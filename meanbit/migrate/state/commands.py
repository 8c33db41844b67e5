"""The commands that messages and reports print."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from meanbit.core.command_line import command
from meanbit.migrate.state.saved import Phase, State


class Step(str):
    """A sentence that ends in a command, which a terminal shows on a line of its own."""

    words: str
    command: str

    @classmethod
    def of(cls, words: str, *commands: str) -> Self:
        step = cls(f"{words}: {' && '.join(commands)}")
        step.words, step.command = words, " && ".join(commands)
        return step


@dataclass(frozen=True)
class Commands:
    """The commands of one migration, or of a collection that has none yet."""

    store: str
    collection: str | None = None
    state: State | None = None
    to: str | None = None
    vector: str | None = None
    queries: Mapping[str, object] = field(default_factory=dict)
    """The flags that give them."""
    allow_pickle: bool = False

    def __call__(self, verb: str, **options: object) -> str:
        state = self.state
        usual: dict[str, object] = {"vector": self.vector}
        if state and verb == "migrate":
            usual |= {"scores": state.layout.scores, "in_place": state.in_place}
        if state and not state.in_place:
            usual["to"] = self.to or state.to
        last = {} if verb in ("status", "rollback", "finish") else dict(self.queries)
        last["allow_pickle"] = self.allow_pickle and verb not in ("status", "rollback", "tune")
        return command(verb, self.store, self.collection, **(usual | options | last))

    def next_step(self) -> str:
        state = self.state
        if state is None:
            return Step.of("Compare the options", self("plan"))
        if state.finished:
            return "This migration has been finished."
        match state.phase:
            case Phase.COPYING:
                return Step.of("Resume the copy", self("migrate"))
            case Phase.COPIED:
                return Step.of("Check it, then switch", self("verify"), self("cutover"))
            case Phase.CUTTING_OVER:
                return Step.of("Finish the switch", self("cutover"))
            case Phase.CUT_OVER if state.in_place:
                return Step.of("It is done, and `rollback` undoes it. To clear up", self("finish"))
            case Phase.CUT_OVER:
                words = "When every application has moved, recover any late writes to the source"
                return Step.of(words, self("cutover"))
            case Phase.ROLLING_BACK:
                return Step.of("Finish the rollback", self("rollback"))
            case Phase.ROLLED_BACK if state.restored not in (None, state.source):
                return "To try again, migrate the restored copy to a new target."
            case Phase.ROLLED_BACK:
                return Step.of("To try again", self("migrate"))
