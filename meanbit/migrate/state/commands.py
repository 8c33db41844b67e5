"""The commands that messages and reports print."""

from dataclasses import dataclass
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
    queries: str | None = None

    def __call__(self, verb: str, **options: object) -> str:
        state = self.state
        usual: dict[str, object] = {"vector": self.vector}
        if state and verb == "migrate":
            usual |= {"scores": state.layout.scores, "in_place": state.in_place}
        if state and not state.in_place:
            usual["to"] = self.to or state.to
        queries = None if verb in ("status", "rollback") else self.queries
        return command(verb, self.store, self.collection, **(usual | options), queries=queries)

    def next_step(self) -> str:
        state = self.state
        if state is None:
            return Step.of("Compare the options", self("plan"))
        match state.phase:
            case Phase.COPYING:
                return Step.of("Resume the copy", self("migrate"))
            case Phase.COPIED:
                return Step.of("Check it, then switch", self("verify"), self("cutover"))
            case Phase.CUTTING_OVER:
                return Step.of("Finish the switch", self("cutover"))
            case Phase.CUT_OVER if state.in_place:
                return Step.of("Nothing is left to do. To undo it", self("rollback"))
            case Phase.CUT_OVER:
                words = "When every application has moved, recover any late writes to the source"
                return Step.of(words, self("cutover"))
            case Phase.ROLLING_BACK:
                return Step.of("Finish the rollback", self("rollback"))
            case Phase.ROLLED_BACK if state.restored not in (None, state.source):
                return "To try again, migrate the restored copy to a new target."
            case Phase.ROLLED_BACK:
                return Step.of("To try again", self("migrate"))
