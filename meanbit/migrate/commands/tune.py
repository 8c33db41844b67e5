"""`tune`: the fewest candidates that meet a recall target, found by measuring."""

from contextlib import nullcontext
from typing import Any

from meanbit.adapters.contract import Collection, TunedByCandidates, TunesItself
from meanbit.core.analysis.forecast import MAX_FORECAST_K
from meanbit.core.checks import check_count
from meanbit.core.errors import CheckFailed, InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.storage import StrPath
from meanbit.migrate.records.checks import lossy_notices
from meanbit.migrate.reports import OnProgress, TuningReport
from meanbit.migrate.state.saved import Phase, keep_queries
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study.forecast import STAND_INS
from meanbit.migrate.study.queries import load_queries
from meanbit.migrate.study.questions import Embed, as_queries
from meanbit.migrate.study.recall import RecallMeter
from meanbit.migrate.study.tuning import store_least_candidates


def tune(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    recall: float = 0.95,
    k: int = 10,
    progress: OnProgress = None,
) -> TuningReport:
    """Measure recall on the real engine, and store the least effort that meets `recall`.

    It tunes the target of the collection's migration, or else the upgraded collection itself. `ok`
    is false if no effort does. A plain collection raises `InputError`.
    """
    recall, k = check_recall(recall), check_count("k", k, 1, MAX_FORECAST_K)
    queries = as_queries(queries, model, embed)
    with open_session(store, collection, vector, to, write=True, progress=progress) as session:
        pace, state = session.pace, session.saved
        with session.locked() if state else nullcontext():
            tuned = _upgraded(session)
            if (tuning := tuned.tuning) is None or tuning.candidates(k) is None:
                raise InputError(
                    f"{tuned.name} rescores no candidates, so there is nothing to tune"
                )
            recall_meter = RecallMeter(tuned, tuned, queries, k, pace).read_all()
            before = recall_meter.measure(recall)
            asked = None if recall_meter.stand_ins else recall_meter.queries
            if isinstance(tuning, TunesItself):
                tuning.tune(asked, recall, k)
            elif isinstance(tuning, TunedByCandidates):
                store_least_candidates(tuning, recall_meter, recall)
            after = recall_meter.measure(recall)
            if state and state.phase != Phase.ROLLED_BACK and after.value >= recall:
                # `verify` and `cutover` hold the target to what the operator last asked of it.
                session.update(recall=recall)
            if state and queries is not None:
                keep_queries(session.notes, load_queries(queries, tuned))
        notices = [STAND_INS] if recall_meter.stand_ins else []
        notices += lossy_notices(tuned)
        return TuningReport(tuned.name, after.value >= recall, recall, before, after, notices)


def _upgraded(session: Session) -> Collection:
    state = session.saved
    if state and state.phase in (Phase.COPYING, Phase.ROLLING_BACK):
        raise CheckFailed(f"this migration is still {state.phase}. {session.commands.next_step()}")
    if session.given_to or (state and state.phase != Phase.ROLLED_BACK):
        return session.target()
    named = session.named()
    if named.space is None:
        raise InputError(f"{named.name} is not upgraded. Migrate it, or give a target with --to")
    return named
