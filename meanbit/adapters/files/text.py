"""Rows of delimited text and records of JSON, for vectors and judgements alike."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile
from zlib import error as ZlibError

from meanbit.core.checks import MAX_DIM
from meanbit.core.errors import InputError

Row = tuple[int, list[str]]
Merit = Callable[[list[str]], int]  # of a row's cells: over 1 if they hold data

HEAD_ROWS = 40
MAX_COLUMNS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 24
# In order of preference: a comma may be a decimal mark, and a space may be part of a text.
_SEPARATORS = "\t;|, "
# Rules and row counts, as database shells print them.
_DECORATION = re.compile(r"[+|: ]*--[-+ ][-+|: ,]*|\\\.|\(?\d+ rows?( \w+ed| in set.*)?[).]?")
_BARE_LIST = re.compile(
    r'(?<!["\w])(\[\[[-+\d.e, \[\]]*?\]\]|[\[{(] *-?[\d.][\w.+\-, ]{6,}+[\]})])(?!")'
)
# Ways to read a row, in order of preference. The last forgives text after a closing quote.
_QUOTED, _RAW, _ESCAPES = {"strict": True}, {"quoting": csv.QUOTE_NONE}, {"escapechar": "\\"}
_STYLES: list[dict[str, Any]] = [_QUOTED, _QUOTED | _ESCAPES, _RAW, _RAW | _ESCAPES, {}]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report whatever is wrong with a file as an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it is not UTF-8 text. Save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, BadZipFile, ZlibError, csv.Error, OverflowError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except RecursionError as error:
        raise InputError(f"cannot read {path}: its records nest too deeply") from error
    except RuntimeError as error:  # zipfile's word for encryption or an unknown compression
        raise InputError(f"cannot read {path}: {error}") from error


def suffix_of(path: Path) -> str:
    """In lower case, and from under a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _opened(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"a line is over {MAX_LINE_CHARACTERS} characters. Save one record to a line"
                )
            yield line


def _lines_to_split(path: Path, separator: str) -> Iterator[str]:
    """Lines in which a list without quotes no longer holds the separator."""
    other = " " if separator == "," else ","
    for line in lines(path):
        if separator == " ":
            line = line.replace("\t", " ").strip() + "\n"
        if separator in ", " and any(bracket in line for bracket in "[{("):
            line = _BARE_LIST.sub(lambda found: found[0].replace(separator, other), line)
        yield line


def rows(path: Path, separator: str, merit: Merit, width: int = 0) -> Iterator[Row]:
    """Each row with the number of its first line, whether or not the file quotes or escapes.

    A row is read in the first way that gives it `width` cells and joins no two lines of data.
    """
    # The default of 128 kB is less than one wide vector in a single cell.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    source, ahead, line = _lines_to_split(path, separator), list[str](), 1

    def coming() -> Iterator[str]:
        for i in count():
            ahead.extend(islice(source, i == len(ahead)))
            if i == len(ahead):
                return
            yield ahead[i]

    def readings(first: str) -> Iterator[tuple[list[str], int]]:
        runs_on = first.endswith("\\\n")  # as MySQL escapes a line break
        for style in _STYLES[1::2] + _STYLES if runs_on else _STYLES:
            reader = csv.reader(coming(), delimiter=separator, skipinitialspace=True, **style)
            with suppress(csv.Error):
                cells, taken = next(reader), ahead[: reader.line_num]
                least = 2 if runs_on or not taken[1:] else max(2, merit(cells) / 2)
                data = (one for one in taken if merit(one.strip().split(separator)) >= least)
                if len(taken) == 1 or not list(islice(data, 1, 2)):
                    yield cells, len(taken)

    while first := next(coming(), ""):
        cells, taken = next(readings(first))
        if width and len(cells) != width:
            cells, taken = next((r for r in readings(first) if len(r[0]) == width), (cells, taken))
        if len(cells) > MAX_COLUMNS and separator != " ":
            raise InputError(f"line {line} has too many columns. Save one vector to a row")
        if not _DECORATION.fullmatch(first.strip()):
            yield line, [cell.strip() for cell in cells]
        line += taken
        del ahead[:taken]


def find_separator(path: Path, merit: Merit, known: Callable[[str], bool]) -> tuple[str, list[Row]]:
    """The separator under which the first rows make most sense, and those that are not empty.

    A header with a `known` name that fits the rows below it settles the matter.
    """
    heads = {
        separator: list(islice((r for r in rows(path, separator, merit) if any(r[1])), HEAD_ROWS))
        for separator in _SEPARATORS
    }

    def sense(separator: str) -> tuple[bool, int]:
        head = [cells[: 2 * MAX_DIM] for _, cells in heads[separator]]
        # Spaces also find the numbers inside a text, so they must find far more to win.
        split = [cells for cells in head if len(cells) > 1 and separator != " "]
        splits = 2 * len(split) > len(head)
        named = splits and len(set(map(len, split))) == 1 and any(map(known, split[0]))
        return named, sum(map(merit, head)) * (1 + splits)

    best = max(heads, key=sense)
    if not heads[best]:
        raise InputError("it is empty")
    return best, heads[best]


def number(cell: str) -> float | None:
    """A number with a decimal point or comma, or None."""
    try:
        return None if "_" in cell else float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, with the words that locate it."""
    for line, text in enumerate(lines(path), start=1):
        if text.strip():
            try:
                yield f"line {line}", json.loads(text)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"line {line} is not JSON ({error.msg}). JSON Lines has one record to a line; "
                    "call a file that holds one JSON document .json"
                ) from error


def json_document(path: Path) -> Any:
    """The one JSON value in a file. pandas and others also give JSON Lines the name .json."""
    try:
        with _opened(path) as file:
            return json.load(file)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"it is not JSON: {error}") from error
    return [record for _, record in json_lines(path)]
