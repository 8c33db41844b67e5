"""`plan`: compare what a backend offers for a collection, and say what to do. It writes nothing."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from rich.filesize import decimal

from meanbit.adapters.contract import Check, Layout, Option, Store
from meanbit.adapters.contract.layout import FIXED_PARTS
from meanbit.core.analysis.forecast import MAX_FORECAST_K
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.core.checks import check_count
from meanbit.core.errors import InputError
from meanbit.core.recall.effort import check_recall
from meanbit.core.space.fit import FIT_ROWS
from meanbit.core.storage import StrPath
from meanbit.migrate.reports import Choice, OnProgress, Plan
from meanbit.migrate.runtime.retrying import bare
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.saved import Phase
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study.forecast import SampleStudy, footprint
from meanbit.migrate.study.preflight import free_bytes
from meanbit.migrate.study.queries import judged_ranking
from meanbit.migrate.study.questions import Embed, as_queries
from meanbit.migrate.study.verdict import judged

_FIXED_SECONDS = 5.0
_OWN_RAM = 280_000_000  # Of a migration, beside its sample and the stores that it opens itself.


def plan(
    store: Any,
    collection: str | None = None,
    *,
    to: StrPath | None = None,
    vector: str | None = None,
    queries: Any = None,
    model: str | None = None,
    embed: str | Embed | None = None,
    qrels: Any = None,
    recall: float = 0.95,
    k: int = 10,
    threshold: float | None = None,
    wanted: Layout | None = None,
    allow_pickle: bool = False,
    progress: OnProgress = None,
) -> Plan:
    """Forecast RAM, query time, disk and recall before and after, and say whether to migrate.

    With judgements (`qrels`) it also compares nDCG for original and centred scores. `threshold` is
    a threshold in use today, as the backend reports scores, to carry over to centred scores.
    `wanted` is a layout to judge in place of the best. It writes nothing.
    """
    recall, k = check_recall(recall), check_count("k", k, 1, MAX_FORECAST_K)
    queries = as_queries(queries, model, embed)
    given = {"queries": queries, "allow_pickle": allow_pickle, "progress": progress}
    with open_session(store, collection, vector, to, search=False, **given) as session:
        store, pace, named = session.target_store, session.pace, session.named()
        source = session.outgoing(named, None)
        study, described = SampleStudy(source, queries, pace), source.describe()
        rows, in_place = described.rows, to is None and source.in_place is not None
        ranking = None
        if qrels is not None:
            ranking = judged_ranking(named, pace, study.sample.vectors, queries, qrels, k=k)
        diagnosis = replace(study.diagnosis, rows=study.sample.total)
        options, checks, targets = store.assess(described, session.to or None, in_place=in_place)
        if store is not session.source_store:
            alone = session.source_store.assess(named.describe(), None, in_place=False).options[0]
            options = [alone, *(option for option in options if option.layout)]
        advised = wanted if wanted != Layout("original") else None
        advised = advised or _advised(ranking, study)
        usual = store.offer(described, advised or Layout("original"), in_place=in_place)
        if advised and all(option.layout != usual.layout for option in options):
            options = [*options, replace(usual, label=f"{usual.label}, as advised")]
        elif wanted:  # Only what can be recommended is worth a forecast.
            options = [o for o in options if not o.layout or _is_rival(o, usual, advised)]
        meter, choices = pace.meter("forecasting", len(options)), []
        for option in options:
            choices.append(_choice(study, option, recall, k))
            meter.advance(1)

        verdict = judged(study, options, choices, usual, bool(advised), ranking, recall, k)
        best, peak_ram, peak_disk = verdict.best, _total(choices[0].ram), _total(choices[0].disk)
        notices, command, target = list(filter(None, [source.lossy])), None, None
        steps: list[str] = []
        sample = study.sample.vectors
        own_peak = _OWN_RAM + 2 * sample.nbytes + 3 * sample[:FIT_ROWS].nbytes
        if best is not None and (layout := best.layout) is not None:
            offer = store.offer(described, layout, in_place=in_place)
            # In place, the originals are held once.
            added = max(0, _total(best.disk) - 4 * source.dim * rows * in_place)
            peak_ram, peak_disk = peak_ram + _total(best.ram), peak_disk + added
            if "program" in best.ram and not source.fast_reads:
                own_peak += peak_ram - _total(choices[0].ram | best.ram, *FIXED_PARTS)
            checks = [
                *checks,
                *_disk_check(free_bytes(store, session.to or source.identity), added),
            ]
            notices = [*study.notices(layout), *offer.notices]
            default = store.offer(described, Layout(layout.scores), in_place=in_place)
            if not in_place:
                target = session.given_to or free_name(store, source.name, targets)
            corpus_mean = ranking is not None and ranking.recommended == "corpus mean"
            if corpus_mean and not wanted:
                session.query_flags = {}
            command, steps = _steps(session, layout, default.layout, target, recall)
        instead = [] if verdict.recommended.layout else verdict.recommended.notes
        if verdict.recommended.layout is None:
            *first, last = instead or ["Change nothing"]
            more = ". The steps below are for migrating all the same" * bool(steps)
            steps = [*first, f"{last.rstrip('.')}{more}.", *steps]
        possible = (o for o, c in zip(options, choices, strict=True) if c.meets_target is not False)
        centred = [o for o in possible if o.layout and o.layout.scores == "centred"]
        thresholds = None
        if centred and (last_centred := centred[-1]).layout and diagnosis.verdict != "centred":
            space = study.fit(last_centred.layout, query_mean=last_centred.query_mean)
            thresholds = study.cutoffs(space, threshold)
        return Plan(
            source=source.name,
            rows=rows,
            dim=source.dim,
            metric=source.metric,
            sample_rows=len(study.sample.ids),
            stand_ins=study.queries is None,
            recall_target=recall,
            diagnosis=diagnosis,
            choices=choices,
            recommended=verdict.recommended.label,
            should_migrate=verdict.recommended.layout is not None,
            advice=verdict.advice,
            before=verdict.before,
            after=verdict.after,
            layout=best.layout if best else None,
            target=target,
            instead=instead,
            checks=list(checks),
            peak_ram=peak_ram,
            peak_disk=peak_disk,
            own_peak_ram=own_peak,
            seconds=_FIXED_SECONDS + rows * max(0.5, source.dim / 384) / store.rows_per_second,
            notices=notices,
            thresholds=thresholds,
            ranking=ranking,
            steps=steps,
            command=command,
        )


def _advised(ranking: ScoreComparison | None, study: SampleStudy) -> Layout | None:
    """Centred scores, if they are in use or judged better."""
    now = study.source.layout
    if study.diagnosis.verdict == "centred":
        return None
    if ranking is None:
        return Layout("centred", whiten=now.whiten) if now and now.scores == "centred" else None
    if ranking.recommended == "original":
        return None
    return Layout("centred", whiten=ranking.recommended.endswith("whitened") or None)


def _is_rival(option: Option, usual: Option, advised: Layout | None) -> bool:
    assert option.layout is not None and usual.layout is not None
    return usual.layout == (option.layout if advised else replace(option.layout, copies=None))


def _total(parts: dict[str, int], *only: str) -> int:
    return sum(size for name, size in parts.items() if not only or name in only)


def _choice(study: SampleStudy, option: Option, recall: float, k: int) -> Choice:
    layout = option.layout or (option.native_codec and Layout("original", option.native_codec))
    space = None
    if layout:
        # A native setting knows nothing of the queries.
        try:
            space = study.fit(layout, query_mean=option.query_mean and option.layout is not None)
        except InputError as error:
            # Zero vectors, say, rule out centred scores and nothing else.
            ram, disk = footprint(option, None)
            return Choice(option.label, option.layout, None, False, ram, disk, [f"{error}."])
    outlook = study.outlook(space, option, recall, k)
    notes = [option.setting] if option.setting else []
    if option.setting and outlook is None:
        notes.append("Its recall is not forecast, since none of our codecs models it.")
    elif option.searching and outlook and outlook.recall.candidates:
        notes.append(f"Search with {option.searching(outlook.recall.candidates, k)}")
    if option.layout and option.layout.scores == "centred":
        notes.append("The ranking changes, so judge it by nDCG, with --qrels.")
    ram, disk = footprint(option, space)
    if outlook is None:
        return Choice(option.label, option.layout, None, None, ram, disk, notes)
    expected, meets, curve, time = outlook
    return Choice(option.label, option.layout, expected, meets, ram, disk, notes, curve, time)


def _disk_check(free: int | None, needed: int) -> list[Check]:
    if free is None:
        return [Check("disk", None, f"make sure that the store has {decimal(needed)} free")]
    return [
        Check("disk", free >= needed, f"{decimal(needed)} is needed, and {decimal(free)} is free")
    ]


def _steps(
    session: Session, layout: Layout, default: Layout | None, to: str | None, recall: float
) -> tuple[str, list[str]]:
    """The command that migrates, in place if there is no target, and all the steps in order."""
    store, upgraded, commands = session.source_store, session.named().space, session.commands
    flags = {
        "recall": recall != 0.95 and f"{recall:g}",
        "codec": default is not None and layout.codec != default.codec and layout.codec,
        "index": layout.index,
        "whiten": layout.whiten,
        "copies": layout.copies,
    }
    where = {"to": to, "in_place": not to, "refit": bool(upgraded and not to)}
    command = commands("migrate", scores=layout.scores, **where, **flags)
    steps = [
        "" if upgraded else session.target_store.deploy,
        Step.of(f"{'Copy' if to else 'Add our vector'}, while applications carry on", command),
        Step.of("Check every record, and recall", commands("verify", to=to)),
        store.pause if to else "",
        Step.of("Switch", commands("cutover", to=to)),
        "" if session.is_move else Step.of("To undo it", commands("rollback", to=to)),
        Step.of("Once you are content, clear up", commands("finish", to=to)),
    ]
    return command, list(filter(None, steps))


def usual_target(store: Any, collection: str | None, vector: str | None) -> str | None:
    """Where applications will look for the upgrade, if the source's store knows that."""
    with open_session(store, collection, vector, None, search=False) as session:
        if not (home := session.source_store).chooses_target:
            return None
        session.find()
        if (state := session.saved) and not state.elsewhere and state.phase != Phase.CUT_OVER:
            return state.to
        source = session.named()
        return free_name(
            home, source.name, home.assess(source.describe(), None, in_place=False).targets
        )


def free_name(store: Store, source: str, names: Iterable[str] | None) -> str:
    def is_free(to: str) -> bool:
        there, name = store.destination(to, write=False)
        with nullcontext() if there is store else bare(there):
            name = name or source
            return not (there.exists(name) or name in there.notes.targets(name))

    return next(filter(is_free, names or (f"{source}-v{number}" for number in count(2))))
