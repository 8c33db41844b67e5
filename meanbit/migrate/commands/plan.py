"""`plan`: compare what a backend offers for a collection, and say what to do. It writes nothing."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from rich.filesize import decimal

from meanbit.adapters.contract import Check, Layout, Option, Store
from meanbit.core.analysis.drift import measure_drift
from meanbit.core.analysis.forecast import MAX_FORECAST_K
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.core.checks import check_count
from meanbit.core.errors import InputError
from meanbit.core.recall.effort import check_recall
from meanbit.migrate.reports import Choice, OnProgress, Plan
from meanbit.migrate.runtime.retrying import bare
from meanbit.migrate.state.commands import Step
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study.forecast import SampleStudy, footprint
from meanbit.migrate.study.preflight import free_bytes
from meanbit.migrate.study.queries import judged_ranking

# A saving of RAM under this is not worth a migration.
WORTHWHILE_BYTES = 32_000_000
# A native setting is preferred unless it rescores this many times the candidates.
NATIVE_ALLOWANCE = 2
# The same, where both were tried on the backend's own engine and so are known more closely.
TRIED_ALLOWANCE = 1.35
_FIXED_SECONDS = 5.0


def plan(
    store: Any,
    collection: str | None = None,
    *,
    vector: str | None = None,
    queries: Any = None,
    qrels: Any = None,
    recall: float = 0.95,
    k: int = 10,
    threshold: float | None = None,
    progress: OnProgress = None,
) -> Plan:
    """Forecast recall, RAM and disk for each option, for the whole collection, and recommend one.

    With judgements (`qrels`) it also compares nDCG for original and centred scores. `threshold`
    is a cut-off in use today, as the backend reports scores, to carry over to centred scores.
    """
    recall, k = check_recall(recall), check_count("k", k, 1, MAX_FORECAST_K)
    with open_session(
        store, collection, vector, None, search=False, queries=queries, progress=progress
    ) as session:
        store, pace, source = session.source_store, session.pace, session.named()
        study, described = SampleStudy(source, queries, pace), source.describe()
        rows, in_place = described.rows, source.in_place is not None
        ranking = None
        if qrels is not None:
            ranking = judged_ranking(source, pace, study.sample.vectors, queries, qrels, k=k)
        diagnosis = replace(study.diagnosis, rows=study.sample.total)
        options, checks, targets = store.assess(described, None, in_place=in_place)
        meter, choices = pace.meter("forecasting", len(options)), []
        for option in options:
            choices.append(_choice(study, option, recall, k))
            meter.advance(1)

        usual = store.offer(described, Layout("original"), in_place=in_place)
        bits = {option.label: option.bits for option in options}
        best = _best_migration(choices, bits, usual.layout, ranking, study)
        recommended, advice = _recommend(choices, bits, best, study, ranking)
        notices, command = list(filter(None, [source.lossy])), None
        steps: list[str] = []
        peak_ram, peak_disk = _total(choices[0].ram), _total(choices[0].disk)
        if best is not None and (layout := best.layout) is not None:
            offer = store.offer(described, layout, in_place=in_place)
            # In place, the originals are held once.
            shared = 4 * source.dim * rows * in_place
            peak_ram += _total(best.ram)
            added = max(0, _total(best.disk) - shared)
            peak_disk += added
            checks = [*checks, *_disk_check(free_bytes(store, source.identity), added)]
            notices = [*study.notices(layout), *offer.notices]
            default = store.offer(described, Layout(layout.scores), in_place=in_place)
            to = None if in_place else free_name(store, source.name, targets)
            command, steps = _steps(session, layout, default.layout, to, recall)
            steps += filter(None, [offer.last_step])
        if recommended.layout is None:
            *first, last = recommended.notes or ["Change nothing"]
            more = ". The steps below are for migrating all the same" * bool(steps)
            steps = [*first, f"{last.rstrip('.')}{more}.", *steps]
        possible = (o for o, c in zip(options, choices, strict=True) if c.meets_target is not False)
        centred = next((o for o in possible if o.layout and o.layout.scores == "centred"), None)
        thresholds = None
        if centred and centred.layout and diagnosis.verdict != "centred":
            space = study.fit(centred.layout, query_mean=centred.query_mean)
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
            recommended=recommended.label,
            should_migrate=recommended.layout is not None,
            advice=advice,
            checks=list(checks),
            peak_ram=peak_ram,
            peak_disk=peak_disk,
            seconds=_FIXED_SECONDS + rows * max(0.5, source.dim / 384) / store.rows_per_second,
            notices=notices,
            thresholds=thresholds,
            ranking=ranking,
            steps=steps,
            command=command,
        )


def _total(parts: dict[str, int]) -> int:
    return sum(parts.values())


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


def _candidates(choice: Choice) -> int:
    return (choice.recall and choice.recall.candidates) or 0


def _best_migration(
    choices: list[Choice],
    bits: dict[str, float],
    usual: Layout | None,
    ranking: ScoreComparison | None,
    study: SampleStudy,
) -> Choice | None:
    """Centred scores if they are in use or judged better; else the smallest, best codes."""
    now = study.source.layout
    judged_better = ranking is not None and ranking.recommended != "original"
    centre = judged_better or (ranking is None and now is not None and now.scores == "centred")
    scores = "centred" if centre and study.diagnosis.verdict != "centred" else "original"
    fitting = [
        choice
        for choice in choices
        if choice.layout and choice.layout.scores == scores and choice.meets_target is not False
    ]
    return min(
        fitting, key=lambda c: (bits[c.label], _candidates(c), c.layout != usual), default=None
    )


def _recommend(
    choices: list[Choice],
    bits: dict[str, float],
    best: Choice | None,
    study: SampleStudy,
    ranking: ScoreComparison | None,
) -> tuple[Choice, str]:
    alone, space = choices[0], study.source.space
    centring = ""
    if ranking is None and space is None and study.diagnosis.verdict == "narrow":
        centring = " If you need thresholds that separate hits from noise, use --scores centred."
    if best is None or best.layout is None:
        return alone, f"Do not migrate: no code meets the recall target.{centring}"
    if space is not None and space.scores == best.layout.scores:
        if measure_drift(space, study.sample.vectors).refit:
            return best, "Migrate: the vectors have moved away from the stored mean, so refit it."
        return alone, "Do not migrate: it is upgraded already, and its mean still fits."
    if best.layout.scores == "centred" and ranking is not None:
        return best, f"Migrate to centred scores. {ranking.advice}"
    before, after = _total(alone.ram), _total(best.ram)
    if before - after < WORTHWHILE_BYTES:
        return alone, (
            f"Do not migrate: it takes {decimal(before)} of RAM, so codes would save little."
            f"{centring}"
        )
    natives = [
        choice
        for choice in choices
        if choice.layout is None and choice.meets_target and bits[choice.label] <= bits[best.label]
    ]
    native = min(natives, key=_candidates, default=None)
    allowance = NATIVE_ALLOWANCE if best.milliseconds is None else TRIED_ALLOWANCE
    if native and _candidates(native) <= allowance * _candidates(best):
        return native, (
            f"Do not migrate: one native setting meets the recall target, with "
            f"{_candidates(native)} candidates against our {_candidates(best)}.{centring}"
        )
    against = ""
    if native:
        against = (
            f" It rescores {_candidates(best)} vectors where {native.label} needs "
            f"{_candidates(native)}."
        )
    return best, (
        f"Migrate: RAM falls from {decimal(before)} to {decimal(after)}, and scores stay as "
        f"they are.{against}{centring}"
    )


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
    command = commands(
        "migrate",
        scores=layout.scores,
        to=to,
        in_place=not to,
        refit=bool(upgraded and not to),
        recall=recall != 0.95 and f"{recall:g}",
        codec=layout != default and layout.codec,
        index=layout.index,
    )
    steps = [
        "" if upgraded else store.deploy,
        Step.of(f"{'Copy' if to else 'Add our vector'}, while applications carry on", command),
        Step.of("Check every record, and recall", commands("verify", to=to)),
        store.pause if to else "",
        Step.of("Switch", commands("cutover", to=to)),
        Step.of("To undo it", commands("rollback", to=to)),
    ]
    return command, list(filter(None, steps))


def free_name(store: Store, source: str, names: Iterable[str] | None) -> str:
    def is_free(to: str) -> bool:
        there, name = store.destination(to, write=False)
        with nullcontext() if there is store else bare(there):
            name = name or source
            return not (there.exists(name) or name in there.notes.targets(name))

    return next(filter(is_free, names or (f"{source}-v{number}" for number in count(2))))
