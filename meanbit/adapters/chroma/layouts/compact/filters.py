"""A query's `where` and `where_document`, judged on one record as Chroma's SQLite would."""

import json
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from meanbit.adapters.chroma.api import Reply, may_move

Test: TypeAlias = Callable[[dict[str, Any], str | None], bool]

_DOCUMENT = "#document"
_OPPOSITES = {"$ne": "$eq", "$nin": "$in", "$not_contains": "$contains"}
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}


class _OnlyChroma(Exception):
    """A regular expression, a number that JSON would round, or something unknown."""


class Where:
    def __init__(self, where: Any, where_document: Any) -> None:
        self.arguments = {"where": where, "where_document": where_document}
        self.text = json.dumps([where, where_document])
        self.needs = ["metadatas", *["documents"] * bool(where_document or _DOCUMENT in self.text)]
        """The columns that `passed` reads."""
        try:
            given = [where] * bool(where) + [_on_documents(where_document)] * bool(where_document)
            self._test: Test | None = _compiled({"$and": given})
        except _OnlyChroma:
            self._test = None

    @property
    def is_judged_here(self) -> bool:
        return self._test is not None

    def passed(self, records: Reply, row: int) -> bool:
        assert self._test is not None
        documents = records.get("documents")
        return self._test(records["metadatas"][row] or {}, documents[row] if documents else None)


def _on_documents(clause: Any) -> Any:
    """A `where_document`, as a `where`."""
    for name in ("$and", "$or"):
        if name in (clause or ()):
            return {name: list(map(_on_documents, clause[name]))}
    return {_DOCUMENT: clause}


def _compiled(clause: Any) -> Test:
    key, condition = _only_item(clause)
    if key in ("$and", "$or"):
        tests, joined = list(map(_compiled, condition)), all if key == "$and" else any
        return lambda record, document: joined(test(record, document) for test in tests)
    name, operand = _only_item(condition) if isinstance(condition, dict) else ("$eq", condition)
    wanted, name = name not in _OPPOSITES, _OPPOSITES.get(name, name)
    if (key, name) == (_DOCUMENT, "$contains") and type(operand) is str and "\0" not in operand:
        # SQLite reads a text up to its first NUL.
        return lambda _, text: (text is not None and operand in text.partition("\0")[0]) == wanted
    if key.startswith(("#", "$", "chroma:")):
        raise _OnlyChroma
    holds = _condition(name, operand)
    return lambda record, _: holds(record.get(key)) == wanted


def _condition(name: str, operand: Any) -> Callable[[Any], bool]:
    if name == "$in" and isinstance(operand, list) and len(set(map(type, operand))) == 1:
        forms = {(kind, value) for each in operand for kind, value in _forms(each).items()}
        return lambda value: not isinstance(value, list) and (type(value), value) in forms
    by_type = _forms(operand)
    if name == "$contains":
        kind = type(operand)
        return lambda value: (
            isinstance(value, list) and any(type(v) is kind and v == operand for v in value)
        )
    if (compare := _COMPARISONS.get(name)) is None:
        raise _OnlyChroma
    return lambda value: type(value) in by_type and compare(value, by_type[type(value)])


def _forms(operand: Any) -> dict[type, Any]:
    """What a stored value of each type is compared with. A float is cut to meet whole numbers."""
    if type(operand) in (str, bool):
        return {type(operand): operand}
    if type(operand) not in (int, float) or may_move(operand) or abs(operand) > 2**53:
        raise _OnlyChroma
    return {int: int(operand), float: float(operand)}


def _only_item(clause: Any) -> tuple[str, Any]:
    if not isinstance(clause, dict) or len(clause) != 1:
        raise _OnlyChroma
    ((key, value),) = clause.items()
    return key, value
