"""`upgrade`: plan, migrate, verify and, where no writer needs pausing, cut over."""

import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

from meanbit.adapters.contract import Collection, Layout, Store
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.sampling import sample_rows
from meanbit.core.checks import Floats, Scores
from meanbit.core.errors import InputError
from meanbit.core.space.space import Space
from meanbit.core.storage import StrPath
from meanbit.migrate.commands.cutover import cutover
from meanbit.migrate.commands.migrate import migrate
from meanbit.migrate.commands.plan import plan
from meanbit.migrate.commands.verify import verify
from meanbit.migrate.records.checks import K
from meanbit.migrate.reports import Figures, OnProgress, Refused, Upgrade, Upgrades
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.saved import UNDOING, Phase, State
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study import application
from meanbit.migrate.study.figures import median_ms
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.questions import Embed, as_queries

_TIMED_QUERIES = 100


def upgrade(
    store: Any,
    collection: str | None = None,
    *,
    all: bool = False,
    scores: Scores = "original",
    anyway: bool = False,
    to: StrPath | None = None,
    in_place: bool = False,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    recall: float = 0.95,
    vector: str | None = None,
    codec: str | None = None,
    code_bytes: int | None = None,
    rescore: str | None = None,
    index: str | None = None,
    whiten: bool = False,
    copies: int | None = None,
    space: Space | StrPath | None = None,
    threshold: float | None = None,
    allow_pickle: bool = False,
    max_rate: float | None = None,
    workers: int = 1,
    progress: OnProgress = None,
) -> Upgrade | Upgrades:
    """The whole job, for one collection or `all`. Run it again to go on after a kill.

    It changes nothing if the plan advises against migrating, unless `anyway`. Asking for centred
    `scores`, or for a move to another backend, is reason enough. Other options are `migrate`'s.
    """
    layout = Layout(scores, codec, code_bytes, rescore, index, whiten or None, copies)
    shared = {"vector": vector, "queries": as_queries(queries, model, embed), "progress": progress}
    shared["allow_pickle"] = allow_pickle
    copying = {"in_place": in_place, "space": space, "threshold": threshold}
    job = _Job(
        store,
        to,
        layout,
        recall,
        anyway,
        shared,
        copying,
        {"max_rate": max_rate, "workers": workers},
    )
    if not all:
        return job.run(collection)
    if collection is not None:
        raise InputError("give either a collection or --all")
    each = [job.run_one_of_many(name) for name in job.names()]
    return Upgrades(not any(not one.ok for one in each), each)


class _Job(NamedTuple):
    store: Any
    to: StrPath | None
    layout: Layout
    recall: float
    anyway: bool
    shared: dict[str, Any]
    copying: dict[str, Any]
    pacing: dict[str, Any]

    def names(self) -> list[str | None]:
        with open_store(self.store) as opened:
            names = opened.names()
        if (
            len(names) > 1
            and self.to is not None
            and not os.fsdecode(self.to).startswith(("chroma:", "qdrant:"))
        ):
            raise InputError("with --all, --to must name a store that holds several collections")
        return [*names] or [None]

    def run_one_of_many(self, name: str | None) -> Upgrade:
        try:
            return self.run(name)
        except InputError as error:
            return Upgrade(name or "", ok=False, outcome="refused", advice=str(error))

    def run(self, name: str | None) -> Upgrade:
        started, store, shared = time.monotonic(), self.store, self.shared
        with self._session(name, self.to) as session:
            state, is_move = session.saved, session.is_move
            state = None if state is None or state.phase == Phase.ROLLED_BACK else state
            to = (
                self.to
                if state is None
                else None
                if state.in_place
                else session.given_to or state.to
            )
        if state and state.phase in UNDOING:
            raise InputError("a rollback of this collection is under way. Finish that first")
        layout, made = self.layout, None
        if state is None:
            made = plan(store, name, to=to, recall=self.recall, wanted=layout, **shared)
            if not (made.should_migrate or self.anyway or is_move) or made.layout is None:
                left = Upgrade(made.source, True, "left alone", made.advice, steps=made.instead)
                return replace(left, before=made.before, after=made.after)
            layout, to = made.layout, None if self.copying["in_place"] else to or made.target
        elif state.phase == Phase.CUT_OVER and layout.scores == state.layout.scores:
            return self._finished(name, to, Upgrade(state.name, True, "upgraded already", ""))
        before = self._figures(name, to, state) if state is None or not state.in_place else None
        found = Upgrade(made.source if made else state.name if state else "", True, "", "")
        if state is None or state.phase != Phase.CUTTING_OVER:
            flags = vars(layout) | {"whiten": bool(layout.whiten), "recall": self.recall}
            options: dict[str, Any] = (
                flags | self.copying | {"to": to, "in_place": to is None} | self.pacing
            )
            copied = migrate(store, name, **options, **shared)
            found = replace(found, thresholds=copied.thresholds, notices=copied.notices)
        with self._session(name, to) as session:
            switches = session.in_place or not session.source_store.has_other_users
            switches = switches or session.state.phase == Phase.CUTTING_OVER
        if switches:
            # It verifies every record before it switches.
            switched = cutover(store, name, to=to, **shared, **self.pacing)
            notices = [*found.notices, *switched.notices]
            found, measured = replace(found, ok=switched.ok, notices=notices), switched.recall
        else:
            checked = verify(store, name, to=to, **shared, **self.pacing)
            # Writes that came after the copy are the cut-over's to catch up with.
            if faults := [d for d in checked.differences if d.kind in ("recall", "setting")]:
                raise Refused(f"not switched: {faults[0].detail}", faults)
            measured = checked.recall
        after = self._figures(name, to, None, of_target=True)
        after = replace(after, recall=measured.value if measured else None)
        if made:
            before = before and replace(before, recall=made.before.recall)
        found = replace(
            found,
            outcome="upgraded" if switches else "ready to switch",
            before=before,
            after=after,
            seconds=time.monotonic() - started,
        )
        return self._finished(name, to, found)

    def _session(self, name: str | None, to: StrPath | None, *, write: bool = False) -> Any:
        given = {key: self.shared[key] for key in ("queries", "allow_pickle")}
        return open_session(self.store, name, self.shared["vector"], to, write=write, **given)

    def _finished(self, name: str | None, to: StrPath | None, found: Upgrade) -> Upgrade:
        with self._session(name, to) as session:
            state, commands = session.state, session.commands
            steps: list[str] = []
            if state.phase != Phase.CUT_OVER:
                pause = session.source_store.pause
                steps = [pause, Step.of("Then switch", commands("cutover"))]
            if not session.is_move:
                steps.append(Step.of("To undo it", commands("rollback")))
            steps.append(Step.of("Once you are content, clear up", commands("finish")))
            line = session.target_store.line_to_change(state.move)
            return replace(found, target=session.shown_target, line=line, steps=steps)

    def _figures(
        self, name: str | None, to: StrPath | None, state: State | None, *, of_target: bool = False
    ) -> Figures:
        """What cannot be measured from here is None."""
        with self._session(name, to, write=True) as session:
            store, measured = _side(session, state, of_target)
            queries = _timed_queries(measured, self.shared["queries"])
            if (program := store.application(measured)) is None:
                return Figures(None, median_ms(lambda q: measured.ask(q, K), queries), None, None)
        return Figures(*application.run(program, queries), application.disk_bytes(program), None)


def _side(session: Session, state: State | None, of_target: bool) -> tuple[Store, Collection]:
    if of_target:
        return session.target_store, session.target()
    return session.source_store, session.source() if state else session.named()


def _timed_queries(collection: Collection, queries: Any) -> Floats:
    asked = load_queries(queries, collection)
    if asked is None:
        asked = collection.scan(None, _TIMED_QUERIES)[0].with_vectors().vectors
    return asked[sample_rows(len(asked), _TIMED_QUERIES)]
