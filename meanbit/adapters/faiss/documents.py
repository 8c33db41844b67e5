"""Where a framework keeps its documents, beside an upgraded index that it has saved.

A migration moves only vectors. Writing them under those documents would pair the two wrongly.
"""

from pathlib import Path

from meanbit.core.storage import write_atomically

INDEX_SUFFIX = ".upgraded"
LANGCHAIN, LLAMAINDEX = ".documents.json", ".nodes"


def documents_of(index: Path) -> Path | None:
    suffixes = (LANGCHAIN, LLAMAINDEX) if index.suffix == INDEX_SUFFIX else ()
    return next(filter(Path.exists, map(index.with_suffix, suffixes)), None)


def hand_over(source: Path, target: Path) -> str | None:
    """After a refit, give the target its source's documents, and say how to load the two."""
    documents = documents_of(source)
    if documents is None or target.suffix != INDEX_SUFFIX:
        return None
    suffix = documents.name.removeprefix(source.stem)
    write_atomically(target.with_suffix(suffix), documents.read_bytes(), once=True)
    if suffix == LANGCHAIN:
        return f"FAISS.load_local({str(target.parent)!r}, model, index_name={target.stem!r})"
    return f"FaissVectorStore.from_persist_path({str(target)!r})"
