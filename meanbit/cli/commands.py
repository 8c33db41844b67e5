"""The commands. Each is one call of a public function, imported when the command runs."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from meanbit import __version__

if TYPE_CHECKING:
    from meanbit.core.space.projection import Projection

app = typer.Typer(
    help="Centre embeddings and search them as 1-bit codes.\n\n"
    "Start with upgrade, or with plan to change nothing yet. "
    "Exit status: 0 done, 1 a check failed, 2 bad input, "
    "3 another failure.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _option(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text)


Store = Annotated[
    str,
    Argument(
        metavar="STORE",
        help="A vector file, a FAISS index or a framework's folder, "
        "chroma:PATH_OR_URL, qdrant:PATH_OR_URL or edge:PATH.",
    ),
]
Name = Annotated[
    str | None, _option("NAME", "The collection, if the store has several.", "--collection", "-c")
]
Vector = Annotated[str | None, _option("NAME", "The named vector, if records have several.")]
To = Annotated[str | None, _option("TARGET", "The target: a collection, a path or another store.")]
Queries = Annotated[Path | None, _option("FILE", "Real queries: vectors, or texts to embed.")]
Model = Annotated[str | None, _option("NAME", "The Hugging Face model that embeds the queries.")]
Embed = Annotated[str | None, _option("MODULE:FUNCTION", "Or a function from texts to vectors.")]
AllowPickle = Annotated[bool, Option("--allow-pickle", help="Load LangChain's .pkl, for a move.")]
InPlace = Annotated[bool, Option("--in-place", help="Add our vector to the source.")]
Codec = Annotated[
    str | None, _option("NAME", "allocated, rotated, binary-centred, binary or none.")
]
Rescore = Annotated[str | None, _option("TYPE", "float32, float16, int8 or none.")]
Whiten = Annotated[bool, Option("--whiten", help="Lightly whiten centred scores.")]
Copies = Annotated[int | None, _option("1|2", "On FAISS: 2 is faster, for twice the codes' RAM.")]
Qrels = Annotated[Path | None, _option("FILE", "Relevance judgements, to compare nDCG.")]
Recall = Annotated[float, _option("R", "The recall to reach.")]
KeptRecall = Annotated[float | None, _option("R", "The recall to demand; else the migration's.")]
K = Annotated[int, _option("N", "Hits for each query.", "-k")]
CodeBytes = Annotated[int | None, _option("N", "Bytes a vector for the allocated codec.")]
SpaceFile = Annotated[Path | None, _option("FILE", "A Space that was fitted in Python.")]
IndexType = Annotated[
    str | None,
    _option(
        "TYPE",
        "On FAISS: binary-flat, binary-ivf or binary-hnsw. "
        "On Qdrant: binary, turbo, turbo1.5, turbo2 or turbo4.",
    ),
]
Threshold = Annotated[float | None, _option("OLD", "A threshold to translate for centred scores.")]
MaxRate = Annotated[float | None, _option("N", "The most rows a second.")]
Workers = Annotated[int, _option("N", "Ranges of ids to work on at once, on a Qdrant server.")]
Changes = Annotated[
    str | None,
    _option("carry|discard", "Carry the late writes however many they are, or drop them."),
]
Report = Annotated[Path | None, _option("FILE.html", "Also write a page with charts.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

_SCORES = "original|centred"


def _run(function: Any, **options: Any) -> NoReturn:
    from meanbit.cli.running import run

    run(function, **options)


def _command(declared: Callable[..., None]) -> None:
    """A command's parameters are the keywords of the function of its name in `meanbit.migrate`."""
    name = declared.__name__

    @app.command("eval" if name == "evaluate" else name)
    @functools.wraps(declared)
    def forward(**options: Any) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        _run(getattr(importlib.import_module("meanbit.migrate"), name), **given)


def _projection(text: str) -> "Projection":
    from meanbit.core.space.projection import Projection

    kind: Any
    kind, _, dim = text.partition(":")
    try:
        return Projection(kind, int(dim))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r}. Give pca, random or truncate, and a dimension, such as pca:128"
        ) from None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"meanbit {__version__}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@_command
def upgrade(
    store: Store,
    collection: Name = None,
    all: Annotated[bool, Option("--all", help="Every collection in the store.")] = False,
    to: To = None,
    scores: Annotated[str, _option(_SCORES, "Keep the scores, or centre them.")] = "original",
    anyway: Annotated[bool, Option("--anyway", help="Even if the plan advises against.")] = False,
    in_place: InPlace = False,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    recall: Recall = 0.95,
    codec: Codec = None,
    code_bytes: CodeBytes = None,
    rescore: Rescore = None,
    index: IndexType = None,
    whiten: Whiten = False,
    copies: Copies = None,
    space: SpaceFile = None,
    threshold: Threshold = None,
    allow_pickle: AllowPickle = False,
    workers: Workers = 1,
    max_rate: MaxRate = None,
    as_json: Json = False,
) -> None:
    """Plan, migrate, verify and switch, then show before and after."""


@_command
def finish(
    store: Store,
    collection: Name = None,
    yes: Annotated[bool, Option("--yes", help="Remove what is listed.")] = False,
    to: To = None,
    vector: Vector = None,
    allow_pickle: AllowPickle = False,
    as_json: Json = False,
) -> None:
    """End a migration for good, and clear up what the way back needed."""


@app.command()
def demo(
    texts: Annotated[int, _option("N", "How many docstrings to embed.")] = 5000,
    model: Annotated[
        Path | None, _option("FOLDER", "A local tokenizer.json and onnx/model.onnx.")
    ] = None,
    keep: Annotated[Path | None, _option("FOLDER", "Keep the files in this new folder.")] = None,
    as_json: Json = False,
) -> None:
    """Embed real texts, upgrade a FAISS index of them, and compare."""
    from meanbit.cli.demo import demo

    _run(demo, texts=texts, model=model, keep=keep, as_json=as_json)


@_command
def diagnose(
    store: Store,
    collection: Name = None,
    vector: Vector = None,
    blocks: Annotated[
        list[int] | None, _option("WIDTH", "Report by block; repeat for each, in order.", "--block")
    ] = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Show the spread of scores, and whether centring helps."""


@_command
def evaluate(
    store: Store,
    collection: Name = None,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    qrels: Qrels = None,
    scores: Annotated[str, _option(_SCORES, "The ranking that recall is judged by.")] = "original",
    recall: Recall = 0.95,
    k: K = 10,
    code_bytes: CodeBytes = None,
    projections: Annotated[
        list[object] | None,
        Option(
            "--projection",
            parser=_projection,
            metavar="KIND:DIM",
            help="Also try a projection, such as pca:128. Repeatable.",
        ),
    ] = None,
    space: SpaceFile = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Measure each codec's recall, score error and size."""


@_command
def plan(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    qrels: Qrels = None,
    recall: Recall = 0.95,
    k: K = 10,
    threshold: Threshold = None,
    allow_pickle: AllowPickle = False,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Forecast RAM, query time, disk and recall, and say whether to migrate. Writes nothing."""


@_command
def migrate(
    store: Store,
    scores: Annotated[
        str, _option(_SCORES, "Keep the ranking and scores, or change to centred cosines.")
    ],
    collection: Name = None,
    to: To = None,
    in_place: InPlace = False,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    recall: Recall = 0.95,
    codec: Codec = None,
    code_bytes: CodeBytes = None,
    rescore: Rescore = None,
    index: IndexType = None,
    whiten: Whiten = False,
    copies: Copies = None,
    space: SpaceFile = None,
    threshold: Threshold = None,
    allow_pickle: AllowPickle = False,
    workers: Workers = 1,
    max_rate: MaxRate = None,
    refit: Annotated[bool, Option("--refit", help="Replace an upgraded source's mean.")] = False,
    as_json: Json = False,
) -> None:
    """Make the upgraded copy. Run it again to resume or catch up."""


@_command
def verify(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    recall: KeptRecall = None,
    allow_pickle: AllowPickle = False,
    workers: Workers = 1,
    max_rate: MaxRate = None,
    as_json: Json = False,
) -> None:
    """Compare every record of source and target, and measure recall."""


@_command
def cutover(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    alias: Annotated[str | None, _option("NAME", "The alias to point at the target.")] = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    recall: KeptRecall = None,
    changes: Changes = None,
    allow_pickle: AllowPickle = False,
    workers: Workers = 1,
    max_rate: MaxRate = None,
    as_json: Json = False,
) -> None:
    """Catch up, verify, and switch to the target."""


@_command
def rollback(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    changes: Changes = None,
    max_rate: MaxRate = None,
    as_json: Json = False,
) -> None:
    """Switch back, with the writes made since the cut-over."""


@_command
def status(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    as_json: Json = False,
) -> None:
    """Say where a migration stands, and what comes next."""


@_command
def tune(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    queries: Queries = None,
    model: Model = None,
    embed: Embed = None,
    recall: Recall = 0.95,
    k: K = 10,
    as_json: Json = False,
) -> None:
    """Find and store the least rescoring that meets a recall target."""


@_command
def drift(
    store: Store,
    collection: Name = None,
    to: To = None,
    vector: Vector = None,
    max_shift: Annotated[
        float | None, _option("S", "The shift of the mean that calls for a refit. 0.25 by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check the stored mean. Exits 1 when a refit is due."""
