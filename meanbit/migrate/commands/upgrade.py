"""`upgrade`: plan, migrate, verify and, where no writer needs pausing, cut over."""

import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

from meanbit.adapters.contract import Collection, Layout, Store
from meanbit.adapters.registry import for_several_steps, open_store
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
    With `all`, a collection that is refused is reported and the rest go on. A failed check raises
    `Refused`, and nothing is switched.
    """
    layout = Layout(scores, codec, code_bytes, rescore, index, whiten or None, copies)
    shared = {"vector": vector, "queries": as_queries(queries, model, embed), "progress": progress}
    shared["allow_pickle"] = allow_pickle
    copying = {"in_place": in_place, "space": space, "threshold": threshold}
    job = _Job(
        for_several_steps(store),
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
        started = time.monotonic()
        with self._session(name, self.to) as session:
            state, is_move, given_to = session.saved, session.is_move, session.given_to
        if state is None or state.phase == Phase.ROLLED_BACK:
            found = self._start(name, is_move)
        else:
            found = self._resume(name, None if state.in_place else given_to or state.to, state)
        return replace(found, seconds=time.monotonic() - started)

    def _start(self, name: str | None, is_move: bool) -> Upgrade:
        made = plan(
            self.store, name, to=self.to, recall=self.recall, wanted=self.layout, **self.shared
        )
        if not (made.should_migrate or self.anyway or is_move) or made.layout is None:
            left = Upgrade(made.source, True, "left alone", made.advice, steps=made.instead)
            return replace(left, before=made.before, after=made.after)
        to = None if self.copying["in_place"] else self.to or made.target
        before = replace(self._figures(name, to, None), recall=made.before.recall)
        found = Upgrade(made.source, True, "", "", before=before)
        return self._switch(name, to, self._copy(name, to, made.layout, found))

    def _resume(self, name: str | None, to: StrPath | None, state: State) -> Upgrade:
        if state.phase in UNDOING:
            raise InputError("a rollback of this collection is under way. Finish that first")
        if state.phase == Phase.CUT_OVER and self.layout.scores == state.layout.scores:
            return self._with_steps(name, to, Upgrade(state.name, True, "upgraded already", ""))
        before = None if state.in_place else self._figures(name, to, state)
        found = Upgrade(state.name, True, "", "", before=before)
        if state.phase != Phase.CUTTING_OVER:
            found = self._copy(name, to, self.layout, found)
        return self._switch(name, to, found)

    def _copy(
        self, name: str | None, to: StrPath | None, layout: Layout, found: Upgrade
    ) -> Upgrade:
        options = vars(layout) | self.copying | self.pacing | self.shared
        options |= {"whiten": bool(layout.whiten), "to": to, "in_place": to is None}
        copied = migrate(self.store, name, recall=self.recall, **options)
        return replace(found, thresholds=copied.thresholds, notices=copied.notices)

    def _switch(self, name: str | None, to: StrPath | None, found: Upgrade) -> Upgrade:
        """Or only verify, if writers would have to pause."""
        options = self.shared | self.pacing
        with self._session(name, to) as session:
            is_safe = session.in_place or not session.source_store.has_other_users
            is_begun = session.state.phase == Phase.CUTTING_OVER
        if is_safe or is_begun:
            switched = cutover(self.store, name, to=to, **options)  # It verifies first.
            notices, recall = [*found.notices, *switched.notices], switched.recall
            found = replace(found, ok=switched.ok, outcome="upgraded", notices=notices)
        else:
            checked = verify(self.store, name, to=to, **options)
            # Writes that came after the copy are the cut-over's to catch up with.
            if faults := [d for d in checked.differences if d.kind in ("recall", "setting")]:
                raise Refused(f"not switched: {faults[0].detail}", faults)
            found, recall = replace(found, outcome="ready to switch"), checked.recall
        after = self._figures(name, to, None, of_target=True)
        after = replace(after, recall=recall.value if recall else None)
        return self._with_steps(name, to, replace(found, after=after))

    def _session(self, name: str | None, to: StrPath | None, *, write: bool = False) -> Any:
        given = {key: self.shared[key] for key in ("queries", "allow_pickle")}
        return open_session(self.store, name, self.shared["vector"], to, write=write, **given)

    def _with_steps(self, name: str | None, to: StrPath | None, found: Upgrade) -> Upgrade:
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
            notices = [each for each in found.notices if not (line and each.endswith(line))]
            target = session.shown_target
            return replace(found, target=target, line=line, steps=steps, notices=notices)

    def _figures(
        self, name: str | None, to: StrPath | None, state: State | None, *, of_target: bool = False
    ) -> Figures:
        """What cannot be measured from here is None."""
        with self._session(name, to, write=True) as session:
            store, measured = _side(session, state, of_target)
            queries = _timed_queries(measured, self.shared["queries"])
            if (program := store.application(measured)) is None:
                if of_target:
                    measured.flush(index=True)  # A server is slow while it rebuilds for a switch.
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
