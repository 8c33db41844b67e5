"""Relevance judgements in BEIR's and TREC's layouts, and in tables and JSON like them."""

from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from meanbit.adapters.files import text
from meanbit.adapters.files.arrays import npz_array, npz_names
from meanbit.adapters.files.columns import listed, plain
from meanbit.adapters.files.parquet import open_parquet
from meanbit.adapters.files.table import id_text
from meanbit.core.errors import InputError

Judgements = dict[str, dict[str, int]]
_Entry = tuple[str, object, object, object]  # where it stands, query, document, grade

_QUERY = ("queryid", "qid", "topicid", "topic", "questionid", "query", "q")
_DOCUMENT = ("corpusid", "docid", "documentid", "docno", "pid", "passageid", "document", "doc")
_GRADE = ("score", "relevance", "rel", "relevant", "grade", "label", "judgement", "judgment")
_MISSING = (None, "", "\\N")
_LAYOUTS = "Give it the header query-id, corpus-id, score, or TREC's four columns"


def read_judgements(path: str | PathLike[str]) -> Judgements:
    """Read `{query id: {document id: grade}}`. Ids are strings, and grades whole numbers."""
    file = Path(path).expanduser()
    judgements: Judgements = {}
    with text.reading(file):
        for where, query, document, cell in _entries(file):
            if query in _MISSING or document in _MISSING:
                raise InputError(f"{where} lacks a query id or a document id")
            grade = text.number(str(int(cell) if isinstance(cell, bool) else cell))
            if grade is None or not grade.is_integer():
                raise InputError(f"the grade on {where} is {cell!r}, not a whole number")
            grades = judgements.setdefault(id_text(query), {})
            if grades.setdefault(id_text(document), int(grade)) != grade:
                raise InputError(
                    f"{where} grades document {document!r} again for query {query!r}, "
                    "and differently. Keep one grade"
                )
        if not judgements:
            raise InputError("it holds no judgements")
    return judgements


def _entries(path: Path) -> Iterable[_Entry]:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return _from_records(text.json_lines(path))
        case ".json":
            return _from_json(text.json_document(path))
        case ".parquet":
            with open_parquet(path) as file:
                return _from_json(file.read().to_pylist())
        case ".npz":
            return _from_npz(path)
    return _from_delimited(path)


def _positions(names: Sequence[str]) -> tuple[int, int, int | None] | None:
    """Where the query, document and grade are. With no grades, every listed pair is relevant."""
    keys = [plain(name) for name in names]
    query, document, grade = (
        next((keys.index(name) for name in usual if name in keys), None)
        for usual in (_QUERY, _DOCUMENT, _GRADE)
    )
    if query is None or document is None:
        return None
    if "rank" in keys:
        raise InputError("it has ranks, so it holds search results, not judgements")
    if grade is None and sum(map(bool, keys)) > 2:
        raise InputError(f"none of {listed(names)} is known as the grade. Call it 'score'")
    return query, document, grade


def _from_records(records: Iterable[tuple[str, Any]]) -> Iterator[_Entry]:
    for where, record in records:
        positions = _positions(list(record)) if isinstance(record, dict) else None
        if positions is None:
            raise InputError(f"{where} lacks the keys query-id, corpus-id and score")
        query, document, grade = positions
        values = list(record.values())
        if isinstance(values[query], list | dict) or isinstance(values[document], list | dict):
            raise InputError(f"{where} nests its ids. Give one query and one document to a record")
        yield where, values[query], values[document], 1 if grade is None else values[grade]


def _from_json(document: Any) -> Iterator[_Entry]:
    if not isinstance(document, dict) or not all(isinstance(v, dict) for v in document.values()):
        records = document if isinstance(document, list) else [document]
        yield from _from_records((f"record {i}", r) for i, r in enumerate(records, start=1))
        return
    if _positions(list(document)):
        raise InputError("it holds one object for each column. Export it with orient='records'")
    for query, grades in document.items():
        for name, grade in grades.items():
            yield f"query {query!r}", query, name, grade


def _from_npz(path: Path) -> Iterator[_Entry]:
    with ZipFile(path) as archive:
        rows = npz_array(archive, "qrels") if "qrels" in npz_names(archive) else None
    if rows is None or rows.ndim != 2 or rows.shape[1] != 3:
        raise InputError("it has no array 'qrels' with rows of query, document and grade")
    for i, (query, document, grade) in enumerate(rows.tolist()):
        yield f"row {i}", query, document, grade


def _looks_like_judgement(cells: list[str]) -> int:
    filled = [cell for cell in cells if cell]
    if len(filled) < 2:
        return 0
    return 1 + (len(filled) > 2 and any(text.number(cell) is not None for cell in filled))


def _from_delimited(path: Path) -> Iterator[_Entry]:
    separator, head = text.find_separator(path, _looks_like_judgement, lambda n: plain(n) in _QUERY)
    header_line, header = next((row for row in head if _positions(row[1])), (0, []))
    positions = _positions(header)
    if positions is None:
        header_line, positions = _positions_without_header(head)
    query, document, grade = positions
    width = len(header) or 1 + (grade or 0)

    def whole(cells: list[str]) -> int:
        fits = len(cells) == width
        return 2 * (fits and (grade is None or text.number(cells[grade]) is not None))

    for line, cells in text.rows(path, separator, whole, width):
        if line <= header_line or cells == header or not any(cells):
            continue
        if len(cells) <= max(query, document, grade or 0) or any(cells[width:]):
            raise InputError(f"line {line} has {len(cells)} columns, not {width}. {_LAYOUTS}")
        yield f"line {line}", cells[query], cells[document], 1 if grade is None else cells[grade]


def _positions_without_header(head: list[text.Row]) -> tuple[int, tuple[int, int, int]]:
    """The last line of the titles, and the columns of BEIR's layout or TREC's."""
    columns = [i for i, cell in enumerate(head[-1][1]) if cell]
    data = [
        (line, cells)
        for line, cells in head
        if len(cells) > columns[-1] and text.number(cells[columns[-1]]) is not None
    ]
    if len(columns) == 6:
        raise InputError("it has six columns, like a TREC run. Judgements have three or four")
    if not data or len(columns) not in (3, 4):
        raise InputError(f"its columns are not recognised. {_LAYOUTS}")
    for line, cells in head:
        if line < data[0][0] and len(columns) - 1 <= sum(map(bool, cells)) <= len(columns):
            raise InputError(f"line {line} is not a known header or a judgement. {_LAYOUTS}")
    if len(columns) == 4:
        # TREC's second column is a constant or a round; a row index in front would shift it.
        constant = all(cells[columns[1]].upper() in ("0", "Q0") for _, cells in data)
        if not constant and len({cells[columns[0]] for _, cells in data}) == len(data):
            raise InputError(f"its first column could be a query or a row number. {_LAYOUTS}")
    return data[0][0] - 1, (columns[0], columns[-2], columns[-1])
