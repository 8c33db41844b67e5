"""Questions from a text file with one to a line, or from JSON Lines as BEIR writes them."""

from pathlib import Path

from meanbit.adapters.files import text
from meanbit.adapters.files.table import id_text
from meanbit.core.errors import InputError

_TEXTS, _IDS = ("text", "query", "question"), ("_id", "id", "query_id", "qid")


def read_questions(path: Path) -> tuple[list[str] | None, list[str]]:
    """Their ids, if every one has an id, and their texts."""
    with text.reading(path := path.expanduser()):
        if (suffix := text.suffix_of(path)) in ("", ".txt"):
            return None, [line.strip() for line in text.lines(path) if line.strip()]
        if suffix not in (".jsonl", ".ndjson"):
            raise InputError("questions are read from .txt, one to a line, or from .jsonl")
        ids, texts = [], []
        for where, record in text.json_lines(path):
            fields = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
            if not isinstance(asked := next((fields[k] for k in _TEXTS if k in fields), None), str):
                raise InputError(f"{where} has no text under any of {', '.join(_TEXTS)}")
            ids += [id_text(fields[key]) for key in _IDS if key in fields][:1]
            texts.append(asked)
        return ids if len(ids) == len(texts) else None, texts
