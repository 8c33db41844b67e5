"""Real embeddings on any machine: the standard library's docstrings, through MiniLM."""

import ast
import random
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meanbit.core.arrays.exact import unit
from meanbit.core.checks import Floats
from meanbit.core.errors import InputError, require
from meanbit.migrate.runtime.progress import Meter

MODEL = "Xenova/all-MiniLM-L6-v2"

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_BATCH = 32


def docstrings() -> tuple[list[str], list[str]]:
    """First paragraphs of docstrings, and queries made of functions' names; both shuffled."""
    root = Path(sysconfig.get_path("stdlib"))
    texts, queries = set(), set()
    for node in (node for path in _sources(root) for node in _documented(path)):
        text = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
        if 20 <= len(text) <= 200:
            texts.add(text)
            if len(words := node.name.lower().replace("_", " ").split()) > 1:
                queries.add(" ".join(words))
    shuffle = random.Random(0).sample
    return shuffle(sorted(texts), len(texts)), shuffle(sorted(queries), len(queries))


def _sources(folder: Path) -> list[Path]:
    inner = [path for path in folder.iterdir() if path.is_dir() and path.name not in _SKIPPED]
    return [*folder.glob("*.py"), *(path for each in inner for path in _sources(each))]


def _documented(path: Path) -> list[ast.FunctionDef | ast.ClassDef]:
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError, OSError):
        return []
    nodes += [inner for node in nodes if isinstance(node, ast.ClassDef) for inner in node.body]
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]


class Encoder:
    """Mean-pooled sentence embeddings from an ONNX model."""

    def __init__(self, folder: Path | None, weights: str = "onnx/model.onnx") -> None:
        runtime = require("onnxruntime", extra="demo")
        tokenizers = require("tokenizers", extra="demo")
        runtime.disable_telemetry_events()
        tokenizer, weights = (_model_file(folder, name) for name in ("tokenizer.json", weights))
        loaded = tokenizers.Tokenizer.from_file(tokenizer)
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.session = runtime.InferenceSession(weights, providers=["CPUExecutionProvider"])

    def embed(self, texts: Sequence[str], meter: Meter) -> Floats:
        encoded = [self.tokenizer.encode(text) for text in texts]
        tokens = [each.ids[: sum(each.attention_mask)] for each in encoded]
        # Batches of like lengths waste no time on padding.
        order = np.argsort([len(each) for each in tokens], kind="stable")
        sums = []
        for start in range(0, len(order), _BATCH):
            batch = [tokens[row] for row in order[start : start + _BATCH]]
            mask = np.arange(len(batch[-1])) < np.array([[len(each)] for each in batch])
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(batch)
            feed = {
                "input_ids": ids,
                "attention_mask": mask.astype("i8"),
                "token_type_ids": 0 * ids,
            }
            wanted = {each.name: feed[each.name] for each in self.session.get_inputs()}
            sums.append((self.session.run(None, wanted)[0] * mask[..., None]).sum(1))
            meter.advance(len(batch))
        return unit(np.vstack(sums)[order.argsort()])


def _model_file(folder: Path | None, name: str) -> str:
    if folder is not None:
        if not (folder / name).is_file():
            raise InputError(f"--model: {folder} has no {name}. Give a copy of {MODEL}")
        return str(folder / name)
    hub = require("huggingface_hub", extra="demo")
    try:
        return str(hub.hf_hub_download(MODEL, name))
    except OSError as error:
        raise InputError(
            f"could not download {MODEL} ({type(error).__name__}). "
            "Check the connection, or give a folder with a copy of it in --model"
        ) from error
