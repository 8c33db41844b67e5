"""Which option to recommend: a migration only if it leaves the user better off."""

from typing import NamedTuple

from rich.filesize import decimal

from meanbit.adapters.contract import Option
from meanbit.core.analysis.drift import measure_drift
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.migrate.reports import Choice, Figures
from meanbit.migrate.study.figures import Figuring
from meanbit.migrate.study.forecast import SampleStudy

WORTHWHILE_BYTES = 16_000_000
"""A smaller saving of RAM is within the forecast's error."""
SLOWER = 1.15
"""Times closer than this ratio count as equal."""
TWO_COPIES_FROM = 300_000
# A native setting is preferred unless it rescores this many times the candidates.
NATIVE_ALLOWANCE = 2
# The same, where both were tried on the backend's own engine and so are known more closely.
TRIED_ALLOWANCE = 1.35


class Verdict(NamedTuple):
    recommended: Choice
    best: Choice | None
    """The best migration, whether or not it is recommended."""
    advice: str
    before: Figures
    after: Figures | None


def judged(
    study: SampleStudy,
    options: list[Option],
    choices: list[Choice],
    usual: Option,
    is_advised: bool,
    ranking: ScoreComparison | None,
    recall: float,
    k: int,
) -> Verdict:
    """`usual` is the default for the scores in question or, if `is_advised`, the layout to take."""
    by_label, figuring = {option.label: option for option in options}, Figuring(study, k)
    alone, source = choices[0], study.source
    before = Figures(
        sum(alone.ram.values()),
        figuring.milliseconds_now,
        sum(alone.disk.values()),
        figuring.recall_now(),
    )

    def figures(choice: Choice) -> Figures:
        option = by_label[choice.label]
        space = study.fit(option.layout, query_mean=option.query_mean) if option.layout else None
        freed = sum(option.finished.values())
        ram, disk = (sum(parts.values()) - freed for parts in (choice.ram, choice.disk))
        reached = choice.recall.value if choice.recall else before.recall
        return Figures(ram, figuring.milliseconds(option, choice, space, recall), disk, reached)

    assert usual.layout is not None
    copies = 2 if study.sample.total >= TWO_COPIES_FROM else None
    fitting = [
        (choice, layout)
        for choice in choices
        if (layout := choice.layout) and choice.meets_target is not False
        if (layout == usual.layout if is_advised else layout.scores == "original")
    ]
    centring = ""
    if ranking is None and source.space is None and study.diagnosis.verdict == "narrow":
        centring = " If you need thresholds that separate hits from noise, use --scores centred."
    if not fitting:
        return Verdict(
            alone, None, f"Do not migrate: no code meets the recall target.{centring}", before, None
        )
    best, layout = min(
        fitting,
        key=lambda e: (
            by_label[e[0].label].bits,
            e[1].copies != copies,
            _candidates(e[0]),
            e[1] != usual.layout,
        ),
    )
    after = figures(best)

    def verdict(choice: Choice, advice: str) -> Verdict:
        shown = after if choice in (alone, best) else figures(choice)
        return Verdict(choice, best, advice, before, shown)

    if (space := source.space) is not None and (space.scores, space.whiten) == (
        layout.scores,
        bool(layout.whiten),
    ):
        if measure_drift(space, study.sample.vectors).refit:
            return verdict(
                best, "Migrate: the vectors have moved away from the stored mean, so refit it."
            )
        return verdict(alone, "Do not migrate: it is upgraded already, and its mean still fits.")
    if layout.scores == "centred":
        return verdict(
            best, f"Migrate to centred scores. {ranking.advice if ranking else ''}".strip()
        )
    natives = [
        choice
        for choice in choices
        if choice.layout is None and choice.meets_target
        if by_label[choice.label].bits <= by_label[best.label].bits
    ]
    native = min(natives, key=_candidates, default=None)
    allowance = NATIVE_ALLOWANCE if best.milliseconds is None else TRIED_ALLOWANCE
    saves = native and (before.ram or 0) - sum(native.ram.values()) >= WORTHWHILE_BYTES
    ours, theirs = _candidates(best), _candidates(native or best)
    if native and saves:
        meets = f"Do not migrate: {native.label} meets the recall target, and"
        if theirs <= allowance * ours:
            reads = f"reads {theirs} vectors from disk against our {ours}"
            return verdict(native, f"{meets} {reads}.{centring}")
        if native.milliseconds and _is_slower(after, figures(native)):
            return verdict(native, f"{meets} is faster than our wrapper.{centring}")
    if objection := _objection(before, after):
        return verdict(alone, f"Do not migrate: {objection}.{centring}")
    against = ""
    if native:
        against = f" It reads {ours} vectors from disk where {native.label} needs {theirs}."
    return verdict(
        best, f"Migrate: {_changes(before, after)}, and scores stay as they are.{against}{centring}"
    )


def _candidates(choice: Choice) -> int:
    return (choice.recall and choice.recall.candidates) or 0


def _is_slower(one: Figures, other: Figures) -> bool:
    assert one.milliseconds and other.milliseconds
    return one.milliseconds > SLOWER * other.milliseconds


def _objection(before: Figures, after: Figures) -> str:
    assert before.ram and after.ram and before.milliseconds and after.milliseconds
    if before.ram - after.ram < WORTHWHILE_BYTES:
        faster = before.milliseconds > 2 * after.milliseconds
        return f"the collection is too small to save RAM. If you did, {_changes(before, after)}" + (
            ". If speed matters more, run upgrade with --anyway" * faster
        )
    if _is_slower(after, before):
        return (
            f"searches would be slower. If you did, {_changes(before, after)}. If RAM matters "
            "more, run upgrade with --anyway"
        )
    return ""


def _changes(before: Figures, after: Figures) -> str:
    return (
        f"RAM goes from {decimal(before.ram or 0)} to {decimal(after.ram or 0)} and a search from "
        f"{before.milliseconds:.2g} to {after.milliseconds:.2g} ms"
    )
