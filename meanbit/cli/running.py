"""What every command does around its one call: progress, errors, output and exit status."""

import dataclasses
import json
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from meanbit.cli.redaction import printable, redact, with_flags
from meanbit.cli.terminal import progress_bars, render
from meanbit.core.errors import CheckFailed, MeanbitError

DONE, CHECK_FAILED, BAD_INPUT, FAILED, INTERRUPTED = 0, 1, 2, 3, 130


def run(
    function: Callable[..., Any], *, as_json: bool, report: Path | None = None, **options: Any
) -> NoReturn:
    """Call `function`, print its result, and exit."""
    warnings.formatwarning = _warning_line
    try:
        if report is not None:
            from meanbit.cli.page import check_destination

            check_destination(report := report.expanduser())
        with progress_bars() as progress:
            result = function(progress=progress, **options)
        _print(result, as_json, report)
    except KeyboardInterrupt:
        _fail("interrupted. A migration resumes when it is run again", INTERRUPTED, as_json)
    except CheckFailed as error:
        _fail(str(error), CHECK_FAILED, as_json, getattr(error, "differences", []))
    except MeanbitError as error:
        _fail(str(error), BAD_INPUT, as_json)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        if os.environ.get("MEANBIT_TRACEBACK"):
            print(printable(traceback.format_exc()), file=sys.stderr)
        elif not isinstance(error, OSError):
            message += ". Set MEANBIT_TRACEBACK=1 to see where"
        wrong_path = FileNotFoundError | PermissionError | IsADirectoryError | NotADirectoryError
        _fail(message, BAD_INPUT if isinstance(error, wrong_path) else FAILED, as_json)
    sys.exit(DONE if getattr(result, "ok", True) else CHECK_FAILED)


def plain(value: Any) -> Any:
    """A result as strict JSON values."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(getattr(value, name)) for name in names if not name.startswith("_")}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return with_flags(redact(os.fspath(value))) if isinstance(value, str | os.PathLike) else value


def _warning_line(message: object, *_: Any, **__: Any) -> str:
    """Without Python's file and source line."""
    return printable(f"meanbit: {message}\n")


def _print(result: Any, as_json: bool, report: Path | None) -> None:
    from meanbit.cli import migration_views  # noqa: F401  (registers its views)
    from meanbit.cli.views import view

    if report is not None:
        from meanbit.cli.page import write_page

        write_page(report, view(result))
    if as_json:
        _write(json.dumps(plain(result), indent=2, allow_nan=False) + "\n")
    else:
        _write(render(view(result)))
    if report is not None:
        print(printable(f"Wrote {report}"), file=sys.stderr)


def _write(text: str) -> None:
    """Neither a narrow encoding nor a reader that has left, such as head, changes the status."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int, as_json: bool, differences: Any = ()) -> NoReturn:
    details = [f"  {each}" for each in differences if each.detail not in message]
    print(printable("\n".join([f"meanbit: {message}", *details])), file=sys.stderr)
    if as_json:
        found = {"ok": False, "error": message, "status": status, "differences": differences}
        _write(json.dumps(plain(found), indent=2) + "\n")
    sys.exit(status)
