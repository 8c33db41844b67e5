"""The folders that LangChain's and LlamaIndex's FAISS stores save, read without the frameworks."""

import json
import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import faiss

from meanbit.adapters.contract import ScoreScale
from meanbit.adapters.contract.portable import NODE
from meanbit.adapters.faiss.stored import documents
from meanbit.adapters.faiss.stored.documents import ID_MAP, INDEX_SUFFIX, LANGCHAIN
from meanbit.core.errors import InputError, require
from meanbit.core.storage import parsing

Rows = dict[int, list[Any]]
"""For each id of the index: a name, a text and metadata."""

_LLAMAINDEX_FILE = "*vector_store.json"
_LLAMAINDEX_STORES = ("docstore.json", "index_store.json")


@dataclass(frozen=True)
class Framework:
    name: str
    line: str
    """The import that an application changes."""

    def scale(self, usual: ScoreScale, metric_type: int) -> ScoreScale:
        """In the units of `score_threshold` or `similarity_cutoff`."""
        if metric_type != faiss.METRIC_L2:
            return usual
        if self is LANG_CHAIN:
            return ScoreScale(
                lambda shown: usual.to_score((1 - shown) * math.sqrt(2)),
                lambda score: 1 - usual.from_score(score) / math.sqrt(2),
            )
        return ScoreScale(
            lambda shown: usual.to_score(-math.log(max(shown, 1e-300))),
            lambda score: math.exp(-usual.from_score(score)),
        )


LANG_CHAIN = Framework("LangChain", "from meanbit.adapters.langchain import FAISS")
LLAMA_INDEX = Framework("LlamaIndex", "from meanbit.adapters.llamaindex import FaissVectorStore")


def framework_of(index: Path) -> Framework | None:
    """Of a plain or upgraded index."""
    if saved := index.suffix == INDEX_SUFFIX and documents.documents_of(index):
        return LANG_CHAIN if saved.name.endswith(LANGCHAIN) else LLAMA_INDEX
    if index.suffix == ".faiss" and index.with_suffix(".pkl").is_file():
        return LANG_CHAIN
    beside = all(index.with_name(name).is_file() for name in _LLAMAINDEX_STORES)
    return LLAMA_INDEX if beside and index.match(_LLAMAINDEX_FILE) else None


def index_in(folder: Path) -> Path | None:
    """The framework's index in this folder: the plain one, while that is there."""
    plain = [*folder.glob("*.faiss"), *filter(starts_as_faiss, folder.glob(_LLAMAINDEX_FILE))]
    for paths in plain, folder.glob(f"*{INDEX_SUFFIX}"):
        if len(found := sorted(filter(framework_of, paths))) > 1:
            raise InputError(f"{folder} holds several stores. Give one, such as {found[0]}")
        if found:
            return found[0]
    if any(map(framework_of, folder.glob(_LLAMAINDEX_FILE))):
        raise InputError(
            f"{folder} is LlamaIndex's, but its vectors are not in FAISS. If they are in Chroma or "
            "Qdrant, give that store. Otherwise build the index over a FaissVectorStore first"
        )
    return None


def starts_as_faiss(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == b"I"


def plain_langchain_rows(index: Path, *, allow_pickle: bool) -> Rows:
    file = index.with_suffix(".pkl")
    if not allow_pickle:
        raise InputError(
            f"the documents are in {file}, and loading a pickle can run any code. If you made "
            "that file yourself, add `allow_pickle`"
        )
    require("langchain_community", extra="langchain")
    docstore, names = pickle.loads(file.read_bytes())
    found = {number: (name, docstore.search(name)) for number, name in names.items()}
    return {int(n): [name, d.page_content, d.metadata] for n, (name, d) in found.items()}


def llamaindex_rows(folder: Path, names: dict[int, str] | None) -> Rows:
    """As LlamaIndex writes nodes to a database. `names` are those that our own store has saved."""
    with parsing(f"LlamaIndex store in {folder}"):
        docstore, indexes = (json.loads((folder / f).read_bytes()) for f in _LLAMAINDEX_STORES)
        structures = (json.loads(each["__data__"]) for each in indexes["index_store/data"].values())
        node_ids = {k: v for each in structures for k, v in each.get("nodes_dict", {}).items()}
        if names is None and (id_map := folder / ID_MAP).exists():
            listed = json.loads(id_map.read_bytes())["faiss_id_to_node_id_map"]
            names = {int(number): name for number, name in listed.items()}
        elif names is None:
            names = {int(name): name for name in node_ids}
        nodes = docstore["docstore/data"]
        return {n: _row(nodes[node_ids.get(name, name)]["__data__"]) for n, name in names.items()}


def _row(node: dict[str, Any]) -> list[Any]:
    source = (node.get("relationships") or {}).get("1", {}).get("node_id", "None")
    metadata = {key: value for key, value in node["metadata"].items() if value is not None} | {
        NODE: json.dumps(node | {"text": "", "embedding": None}),
        "_node_type": node.get("class_name", "TextNode"),
        **dict.fromkeys(("document_id", "doc_id", "ref_doc_id"), source),
    }
    return [node["id_"], node.get("text", ""), metadata]
