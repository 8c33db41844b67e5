"""What each command's result says, as parts. Migration steps are in `migration_views`."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Protocol

from rich.filesize import decimal

from meanbit.cli.parts import Chart, Histograms, Part, Table, Text
from meanbit.core.analysis.comparison import Evaluation, Trial
from meanbit.core.analysis.diagnosis import Diagnosis, PairScores
from meanbit.core.analysis.ranking import ScoreComparison
from meanbit.core.analysis.thresholds import Cutoffs
from meanbit.migrate.commands.diagnose import DiagnosisReport
from meanbit.migrate.commands.drift import DriftReport
from meanbit.migrate.study.forecast import STAND_INS


class Interval(Protocol):
    @property
    def value(self) -> float: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...


@singledispatch
def view(result: object) -> Iterator[Part]:
    """The parts of a result's report."""
    raise TypeError(f"no view is registered for {type(result).__name__}")


@view.register
def _(report: DiagnosisReport) -> Iterator[Part]:
    found = report.diagnosis
    yield title(report.source, found.rows, found.dim, report.metric)
    yield from warnings(report.notices)
    yield from diagnosis_parts(found)
    if found.lengths_vary and report.metric != "cosine":
        yield Text("The lengths vary, and centred scores would discard them.", "warning")
    yield Text(found.advice, "advice")


@view.register
def _(found: Evaluation) -> Iterator[Part]:
    first = found.trials[0].forecast
    yield title(found.source, found.rows, found.dim, found.metric)
    yield from warnings(found.notices)
    yield Text(
        f"Against exact search on {found.scores} scores, with {first.queries:,} queries and "
        f"{first.sampled:,} rows"
        + (f"; recall is forecast for all {first.total:,}." if first.extrapolated else ".")
    )
    trials = (*found.trials, *found.by_size)
    yield Text("Without rescoring", "heading")
    yield Table(
        ("", "bytes", "shared", f"recall@{first.k} (95%)", "top-1", "score error"),
        [_alone_row(trial) for trial in trials],
    )
    yield Text(f"Rescoring {first.usual_candidates} candidates", "heading")
    yield Table(
        ("", f"recall@{first.k} (95%)", "top-1", f"candidates for {found.recall_target:g}"),
        [_rescored_row(trial) for trial in trials],
    )
    yield Text(f"Rescoring gives exact scores, and keeps {4 * found.dim:,} bytes a vector on disk.")
    if first.stand_ins:
        yield Text(STAND_INS, "warning")
    yield _by_bytes(found)
    # Trials without codes go last, so that the two charts give each of the others one colour.
    ordered = sorted(found.trials, key=lambda trial: trial.codec is None)
    curves = [(trial.label, trial.forecast.curve) for trial in ordered]
    yield candidates_chart(curves, found.recall_target)
    yield Text(found.advice, "advice")
    yield from ranking_parts(found.ranking)
    yield Text("The vectors", "heading")
    yield from diagnosis_parts(found.diagnosis)
    yield Text(found.diagnosis.advice, "advice")


@view.register
def _(report: DriftReport) -> Iterator[Part]:
    yield Text(f"{report.source}: {'no refit is' if report.ok else 'a refit is'} due", "title")
    yield Text(
        f"The mean of {report.sampled:,} sampled vectors has shifted by {report.shift:.2f} times "
        f"the vectors' usual distance from the stored mean. The limit is {report.limit:.2f}."
    )
    if report.command:
        yield Text(report.command, "command")


def title(source: str, rows: int, dim: int, metric: str) -> Text:
    return Text(f"{source}: {rows:,} vectors of {dim:,} dimensions, {metric}", "title")


def warnings(notices: Sequence[str]) -> Iterator[Part]:
    return (Text(notice, "warning") for notice in notices)


def interval(found: Interval, style: str = ".3f") -> str:
    return f"{found.value:{style}} ({found.low:{style}} to {found.high:{style}})"


def candidates_chart(
    curves: Sequence[tuple[str, Sequence[tuple[float, float]]]], target: float
) -> Chart:
    labels = ("Recall against candidates", "candidates rescored", "recall")
    return Chart(*labels, curves, log_x=True, target=target)


def diagnosis_parts(found: Diagnosis) -> Iterator[Part]:
    yield Text(
        f"The mean of {found.sampled:,} unit vectors has length {found.mean_length:.2f}, "
        f"and takes {found.energy_share:.0%} of their squared length.\n"
    )
    yield Table(
        ("random pairs", "mean cosine", "spread", "range", "1% score over"),
        [_pair_row("raw", found.raw), _pair_row("centred", found.centred)],
    )
    yield Histograms(found.raw.histogram, found.centred.histogram)
    spectrum = [(axis, share) for axis, share in enumerate(found.spectrum, 1) if share > 1e-6]
    if spectrum:
        labels = ("Spectrum after centring", "principal axis", "share of variance")
        yield Chart(*labels, [("variance", spectrum)], log_y=True)
    if found.blocks:
        yield Text("By block", "heading")
        yield Table(
            ("block", "columns", "mean's length", "raw cosine", "centred", "advice"),
            [
                (
                    block.name,
                    f"{block.start} to {block.start + block.width - 1}",
                    f"{block.mean_length:.2f}",
                    f"{block.raw.mean:z.2f} ± {block.raw.spread:.2f}",
                    f"{block.centred.mean:z.2f} ± {block.centred.spread:.2f}",
                    "centre" if block.centre else "leave alone",
                )
                for block in found.blocks
            ],
        )


def ranking_parts(found: ScoreComparison | None) -> Iterator[Part]:
    if found is None:
        return
    yield Text(f"nDCG@{found.k} on {found.queries:,} judged queries", "heading")
    original, *centred = found.rows
    yield Table(
        ("scores", "nDCG", "change, paired", f"top {found.k} kept"),
        [("original", interval(original.ndcg), "", "")]
        + [
            (
                f"centred on the {row.scores}",
                interval(row.ndcg),
                interval(row.gain, "+.3f"),
                f"{row.kept:.0%}",
            )
            for row in centred
        ],
    )
    yield Text(found.advice, "advice")


def cutoff_parts(found: Cutoffs | None) -> Iterator[Part]:
    if found is None or not (found.translation or found.unrelated):
        return
    yield Text(f"Thresholds after centring, as a {found.convention}", "heading")
    if (moved := found.translation) and moved.new is None:
        yield Text(f"None of {moved.pairs:,} sampled pairs passes {moved.old:g}.", "warning")
    elif moved:
        yield Text(
            f"Replace {moved.old:g} with {moved.new:.4f}. Of {moved.pairs:,} sampled pairs the old "
            f"one passes {moved.old_hits:,} and the new one {moved.new_hits:,}; "
            f"{moved.overlap:.0%} of them are the same."
        )
    for share, cutoff in found.unrelated:
        yield Text(f"{cutoff:.4f} admits {100 * share:g}% of random pairs.")
    if found.stand_ins:
        yield Text("These hold between documents. For searches, give --queries.", "warning")


def _pair_row(name: str, pairs: PairScores) -> tuple[str, ...]:
    spread, extent = f"{pairs.spread:.3f}", f"{pairs.low:z.2f} to {pairs.high:z.2f}"
    return name, f"{pairs.mean:z.3f}", spread, extent, f"{pairs.cutoff:z.3f}"


def _alone_row(trial: Trial) -> tuple[str, ...]:
    found, error = trial.forecast, trial.forecast.hit_score_error
    return (
        trial.label,
        f"{trial.vector_bytes:,}",
        decimal(trial.shared_bytes, precision=0),
        interval(found.codes_alone),
        f"{found.top1:.2f}",
        f"{error:.3f}" if error < 1 else f"{error:.3g}",
    )


def _rescored_row(trial: Trial) -> tuple[str, ...]:
    found = trial.forecast
    return (
        trial.label,
        interval(found.recall_at(found.usual_candidates)),
        f"{found.top1_rescored:.2f}",
        f"{found.candidates:,}" if found.candidates else f"over {found.most_candidates:,}",
    )


def _by_bytes(found: Evaluation) -> Chart:
    series: dict[str, list[tuple[float, float]]] = {}
    named = [(trial.label, trial) for trial in found.trials if trial.codec]
    for name, trial in named + [("allocated", trial) for trial in found.by_size]:
        series.setdefault(name, []).append((trial.vector_bytes, trial.forecast.codes_alone.value))
    lines = [(name, sorted(points)) for name, points in series.items()]
    return Chart("Recall against bytes", "bytes a vector", "recall without rescoring", lines)
