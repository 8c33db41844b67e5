"""`plan`: compare what a backend offers for a collection, and say what to do. It writes nothing."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from meanbit.adapters.contract import Check, Collection, Layout, Option
from meanbit.core.checks import check_count
from meanbit.core.drift import measure_drift
from meanbit.core.errors import InputError
from meanbit.core.evaluation.forecast import MAX_FORECAST_K
from meanbit.core.evaluation.ranking import ScoreComparison
from meanbit.core.tuning import check_recall
from meanbit.migrate.reports import Choice, OnProgress, Plan
from meanbit.migrate.state.session import Session, open_session
from meanbit.migrate.study.forecast import SampleStudy, footprint, size
from meanbit.migrate.study.queries import judged_ranking

# A saving of RAM under this is not worth a migration.
WORTHWHILE_BYTES = 32_000_000
# A native setting is preferred unless it rescores this many times the candidates.
NATIVE_ALLOWANCE = 2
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
        home, pace, source = session.home, session.pace, session.named()
        study, rows = SampleStudy(source, queries, pace), pace.retry(source.count)
        ranking = None
        if qrels is not None:
            ranking = judged_ranking(source, pace, study.sample.vectors, queries, qrels, k=k)
        diagnosis = replace(study.diagnosis, rows=study.sample.total)
        options = pace.retry(lambda: home.options(source))
        meter, choices = pace.meter("forecasting", len(options)), []
        for option in options:
            choices.append(_choice(study, option, recall, k))
            meter.advance(1)

        in_place = _can_extend(session, source)
        usual = pace.retry(lambda: home.offer(source, Layout("original"), in_place=in_place))
        best = _best_migration(choices, usual.layout, ranking, study)
        recommended, advice = _recommend(choices, best, study, ranking)
        checks = pace.retry(lambda: home.checks(source, in_place=in_place))
        notices, command = list(filter(None, [source.lossy])), None
        steps: list[str] = []
        peak_ram, peak_disk = _total(choices[0].ram), _total(choices[0].disk)
        if best is not None and (layout := best.layout) is not None:
            offer = pace.retry(lambda: home.offer(source, layout, in_place=in_place))
            # In place, the originals are held once.
            shared = 4 * source.dim * rows * in_place
            peak_ram += _total(best.ram)
            added = max(0, _total(best.disk) - shared)
            peak_disk += added
            checks = [*checks, *_disk_check(pace.retry(home.free_bytes), added)]
            notices = [*study.notices(layout), *offer.notices]
            said = any("disk" in notice.lower() for notice in offer.notices)
            if _total(best.disk) > _total(choices[0].disk) and not said:
                notices.append("The disk in use grows, since the originals are kept for rescoring.")
            default = pace.retry(
                lambda: home.offer(source, Layout(layout.scores), in_place=in_place)
            )
            command, steps = _steps(session, layout, default.layout, in_place, recall)
        if recommended.layout is None:
            first = recommended.notes[0] if recommended.notes else "Change nothing"
            steps = [
                f"{first}{'. The steps below are for migrating all the same' * bool(steps)}.",
                *steps,
            ]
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
            checks=checks,
            peak_ram=peak_ram,
            peak_disk=peak_disk,
            seconds=_FIXED_SECONDS + rows * max(0.5, source.dim / 384) / home.rows_per_second,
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
    space = outlook = None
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
    if option.layout and option.layout.scores == "centred":
        notes.append("The ranking changes, so judge it by nDCG, with --qrels.")
    ram, disk = footprint(option, space)
    if outlook is None:
        return Choice(option.label, option.layout, None, None, ram, disk, notes)
    expected, meets, curve = outlook.recall, outlook.meets_target, outlook.curve
    return Choice(option.label, option.layout, expected, meets, ram, disk, notes, curve)


def _can_extend(session: Session, source: Collection) -> bool:
    try:
        session.pace.retry(lambda: session.home.offer(source, Layout("original"), in_place=True))
    except InputError:
        return False
    return True


def _candidates(choice: Choice) -> int:
    return (choice.recall and choice.recall.candidates) or 0


def _best_migration(
    choices: list[Choice], usual: Layout | None, ranking: ScoreComparison | None, study: SampleStudy
) -> Choice | None:
    """Centred scores if they are in use or judged better; else the codes that rescore least."""
    now = study.source.layout
    judged_better = ranking is not None and ranking.recommended != "original"
    centre = judged_better or (ranking is None and now is not None and now.scores == "centred")
    scores = "centred" if centre and study.diagnosis.verdict != "centred" else "original"
    fitting = [
        choice
        for choice in choices
        if choice.layout and choice.layout.scores == scores and choice.meets_target is not False
    ]
    return min(fitting, key=lambda c: (_candidates(c), c.layout != usual), default=None)


def _recommend(
    choices: list[Choice], best: Choice | None, study: SampleStudy, ranking: ScoreComparison | None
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
            f"Do not migrate: it takes {size(before)} of RAM, so codes would save little.{centring}"
        )
    natives = [choice for choice in choices if choice.layout is None and choice.meets_target]
    native = min(natives, key=_candidates, default=None)
    if native and _candidates(native) <= NATIVE_ALLOWANCE * _candidates(best):
        return native, (
            f"Do not migrate: one native setting meets the recall target, with "
            f"{_candidates(native)} candidates against our {_candidates(best)}.{centring}"
        )
    return best, (
        f"Migrate: RAM falls from {size(before)} to {size(after)}, and scores stay as they are."
        f"{centring}"
    )


def _disk_check(free: int | None, needed: int) -> list[Check]:
    if free is None:
        return [Check("disk", None, f"make sure that the store has {size(needed)} free")]
    return [Check("disk", free >= needed, f"{size(needed)} is needed, and {size(free)} is free")]


def _steps(
    session: Session,
    layout: Layout,
    default: Layout | None,
    in_place: bool,
    recall: float,
) -> tuple[str, list[str]]:
    """The command that migrates, and all the steps in order."""
    source = session.named()
    to = [] if in_place else ["--to", _free_name(session, source)]
    flags = ["--scores", layout.scores, *(to or ["--in-place"])]
    flags += ["--refit"] * (in_place and source.space is not None)
    flags += ["--recall", f"{recall:g}"] * (recall != 0.95)
    if layout != default:
        flags += [
            "--codec",
            str(layout.codec),
            *["--index", str(layout.index)] * bool(layout.index),
        ]
    command = session.command("migrate", *flags)
    steps = [
        f"{'Add our vector' if in_place else 'Copy'}, while applications carry on: {command}",
        f"Check every record, and recall: {session.command('verify', *to)}",
        *([] if in_place else filter(None, [session.home.pause])),
        f"Switch: {session.command('cutover', *to)}",
        f"To undo it: {session.command('rollback', *to)}",
    ]
    if not source.fast_reads and source.space is None:
        steps.insert(0, "Deploy wrap(client) in every application. It changes nothing as yet.")
    return command, steps


def _free_name(session: Session, source: Collection) -> str:
    home, pace = session.home, session.pace

    def is_free(to: str) -> bool:
        there, name = home.destination(to, write=False)
        with nullcontext() if there is home else there:
            name = name or source.name
            return not (there.exists(name) or name in there.noted())

    return next(to for to in home.target_for(source) if pace.retry(partial(is_free, to)))
