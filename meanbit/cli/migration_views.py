"""What the steps of a migration say, as parts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, astuple
from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from meanbit.adapters.contract import Layout
from meanbit.cli.parts import Chart, Part, Table, Text
from meanbit.cli.views import (
    candidates_chart,
    cutoff_parts,
    diagnosis_parts,
    interval,
    ranking_parts,
    title,
    view,
    warnings,
)
from meanbit.migrate.reports import (
    Changes,
    Choice,
    Figures,
    Finish,
    MigrationReport,
    Plan,
    Recall,
    Status,
    SwitchReport,
    TuningReport,
    Upgrade,
    Upgrades,
    Verification,
)
from meanbit.migrate.state.commands import Step

_CHECKS = {True: "passed", False: "FAILED", None: "unknown"}


@view.register
def _(plan: Plan) -> Iterator[Part]:
    yield title(plan.source, plan.rows, plan.dim, plan.metric)
    yield Text(plan.advice, "advice")
    after = "after" if plan.should_migrate or plan.instead else "if migrated"
    yield from _before_and_after(plan.before, plan.after, f"{after}, forecast")
    yield Text("Steps", "heading")
    if plan.should_migrate and plan.command:
        yield Text("meanbit upgrade does these for you, up to the switch.")
    for number, step in enumerate(plan.steps, 1):
        yield from _step(step, f"{number}. ")
    if plan.command:
        yield Text(
            f"Migrating should take about {_duration(plan.seconds)} and "
            f"{decimal(plan.own_peak_ram)} of RAM. The store needs up to "
            f"{decimal(plan.peak_disk)} of disk meanwhile."
        )
    yield from warnings(plan.notices)
    yield Text("The vectors", "heading")
    yield from diagnosis_parts(plan.diagnosis)
    yield Text(plan.diagnosis.advice, "advice")
    yield Text(f"Options, for a recall of {plan.recall_target:g}", "heading")
    timed = any(choice.milliseconds for choice in plan.choices)
    effort = "vectors read from disk" if timed else "candidates"
    header = ("option", "recall (95% interval)", effort, "RAM", "disk", *["ms"] * timed)
    rows = [_choice_row(choice, choice.label == plan.recommended) for choice in plan.choices]
    yield Table(header, [row[: len(header)] for row in rows])
    asked = "documents standing in for queries" if plan.stand_ins else "real queries"
    yield Text(f"Forecast for the whole collection, from {plan.sample_rows:,} rows and {asked}.")
    if timed:
        yield Text(
            "Options with a time were tried on the store's own engine, with part of that sample in "
            "memory. The time is the engine's alone, and a wrapper adds about 0.1 ms to it."
        )
    yield from _charts(plan)
    yield Text("Where the bytes go", "heading")
    yield Table(
        ("option", "RAM", "disk"), [(c.label, _parts(c.ram), _parts(c.disk)) for c in plan.choices]
    )
    # Of many native settings, only the one to make is spelt out, among the steps.
    noted = (choice for choice in plan.choices if choice.layout or not choice.milliseconds)
    yield from (Text(f"{c.label}: {note}") for c in noted for note in c.notes)
    yield from ranking_parts(plan.ranking)
    yield from cutoff_parts(plan.thresholds)
    if plan.checks:
        yield Text("Checks", "heading")
        yield Table((), [(c.name, f"{_CHECKS[c.ok]}: {c.detail}") for c in plan.checks])


@view.register
def _(report: Upgrade) -> Iterator[Part]:
    took = f" in {_duration(report.seconds)}" if report.target and report.after else ""
    yield Text(f"{_route(report.source, report.target)}: {report.outcome}{took}", "title")
    if report.advice:
        yield Text(report.advice, "advice")
    yield from warnings(report.notices)
    yield from cutoff_parts(report.thresholds)
    after = "after, measured" if report.target else "after, forecast"
    yield from _before_and_after(report.before, report.after, after)
    if report.steps:
        yield Text("Next", "heading")
        yield from (part for step in report.steps for part in _step(step))
    if report.line:
        yield Text("The line to change in your application", "heading")
        yield Text(report.line, "command")


@view.register
def _(report: Upgrades) -> Iterator[Part]:
    for each in report.collections:
        yield from view(each)
        yield Text("")


@view.register
def _(report: Finish) -> Iterator[Part]:
    outcome = "finished, and these were removed" if report.done else "finishing would remove these"
    outcome = outcome if report.removes else "nothing to remove"
    yield Text(f"{report.source}: {outcome}", "title")
    yield from (Text(f"- {each}") for each in report.removes)
    yield from warnings(report.gives_up)
    yield from _next(report.next_step)


@view.register
def _(report: MigrationReport) -> Iterator[Part]:
    yield Text(f"{_route(report.source, report.target)}: {report.action}", "title")
    yield _facts(
        rows=f"{report.rows:,} ({_changes(report.changes)})",
        layout=_layout(report.layout),
        Space=report.fingerprint,
        forecast=_recall(report.forecast),
        RAM=_parts(report.ram),
        disk=_parts(report.disk),
        took=_duration(report.seconds) + (f", {report.retries} retries" if report.retries else ""),
    )
    yield from cutoff_parts(report.thresholds)
    yield from warnings(report.notices)
    yield from _next(report.next_step)


@view.register
def _(report: Verification) -> Iterator[Part]:
    outcome = "verified" if report.ok else "FAILED"
    yield Text(f"{_route(report.source, report.target)}: {outcome}", "title")
    yield _facts(
        rows=f"{report.rows:,}",
        measured=_recall(report.recall),
        target=f"{report.recall_target:g}" if report.recall else None,
    )
    yield from warnings([*map(str, report.differences), *report.notices])
    yield from _next(report.next_step)


@view.register
def _(report: SwitchReport) -> Iterator[Part]:
    outcome = report.phase + ("" if report.ok else ", with conflicts")
    yield Text(f"{_route(report.source, report.target)}: {outcome}", "title")
    yield _facts(
        carried=_changes(report.caught_up),
        recovered=_changes(report.recovered),
        measured=_recall(report.recall),
    )
    yield from warnings([*([str(report.conflicts)] if report.conflicts else []), *report.notices])
    yield from _next(report.next_step)


@view.register
def _(report: Status) -> Iterator[Part]:
    phase = report.phase + (" (running now)" if report.running else "")
    yield Text(f"{_route(report.source, report.target)}: {phase}", "title")
    yield _facts(
        source=None if report.source_rows is None else f"{report.source_rows:,} rows",
        target=None if report.target_rows is None else f"{report.target_rows:,} rows",
        layout=_layout(report.layout) if report.layout else None,
        Space=report.fingerprint,
        updated=report.updated,
    )
    yield from _next(report.next_step)


@view.register
def _(report: TuningReport) -> Iterator[Part]:
    outcome = "tuned for" if report.ok else "FAILED to reach"
    yield Text(f"{report.collection}: {outcome} a recall of {report.recall_target:g}", "title")
    yield _facts(before=_recall(report.before), after=_recall(report.after))
    yield from warnings(report.notices)


def _before_and_after(before: Figures | None, after: Figures | None, name: str) -> Iterator[Part]:
    sides = [(label, side) for label, side in (("before", before), (name, after)) if side]
    shown: dict[str, Callable[[Any], str]] = {
        "RAM": decimal,
        "one search": lambda time: f"{time:.3g} ms",
        "disk": decimal,
        "recall": "{:.3f}".format,
    }
    columns = [astuple(side) for _, side in sides]
    rows = [
        (label, *("" if value is None else show(value) for value in values))
        for (label, show), *values in zip(shown.items(), *columns, strict=True)
        if any(value is not None for value in values)
    ]
    if rows:
        yield Table(("", *(label for label, _ in sides)), rows)


def _charts(plan: Plan) -> Iterator[Part]:
    if curved := [choice for choice in plan.choices if choice.curve]:
        points = [(c.label, [(sum(c.ram.values()) / plan.rows, c.curve[0][1])]) for c in curved]
        labels = ("Recall against bytes", "bytes of RAM a vector", "recall without rescoring")
        yield Chart(*labels, points)
        yield candidates_chart([(c.label, c.curve) for c in curved], plan.recall_target)


def _choice_row(choice: Choice, recommended: bool) -> tuple[str, ...]:
    found = choice.recall
    missed = ", under target" if choice.meets_target is False else ""
    return (
        choice.label + " (recommended)" * recommended,
        interval(found) + missed if found else "not forecast",
        f"{found.candidates:,}" if found and found.candidates else "",
        decimal(sum(choice.ram.values())),
        decimal(sum(choice.disk.values())),
        f"{choice.milliseconds:.2f}" if choice.milliseconds else "",
    )


def _facts(**values: str | None) -> Table:
    return Table((), [(name, value) for name, value in values.items() if value])


def _next(step: str) -> Iterator[Part]:
    yield Text("Next", "heading")
    yield from _step(step)


def _step(step: str, number: str = "") -> Iterator[Part]:
    if isinstance(step, Step):
        yield Text(f"{number}{step.words}:")
        yield Text(step.command, "command")
    else:
        yield Text(number + step)


def _route(source: str, target: str | None) -> str:
    return source if target in (None, source) else f"{source} -> {target}"


def _parts(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {decimal(size)}" for name, size in sizes.items() if size)


def _changes(changes: Changes) -> str:
    counts = [f"{count:,} {name}" for name, count in asdict(changes).items() if count]
    return ", ".join(counts) or "no changes"


def _layout(layout: Layout) -> str:
    chosen = asdict(layout).items()
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in chosen if value)


def _recall(found: Recall | None) -> str | None:
    if found is None:
        return None
    rescored = f", rescoring {found.candidates:,}" if found.candidates else ""
    kind = "documents as queries" if found.stand_ins else "real queries"
    return f"recall@{found.k} {interval(found)}{rescored}, on {found.queries:,} {kind}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 120 else f"{timedelta(seconds=round(seconds))} (h:mm:ss)"
