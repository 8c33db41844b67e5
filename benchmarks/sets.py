"""Build the benchmark sets from public text.

python -m benchmarks.sets FOLDER [NAME ...]

The text comes from Debian's dictionaries and manuals, through `apt-get download`. `prose-million`
needs the `demo` extra and a quarter of an hour of one core; the others need the `models` extra.
"""

import argparse
import gzip
import html
import random
import re
import subprocess
from pathlib import Path

import numpy as np

from meanbit.cli.demo_texts import Encoder
from meanbit.migrate.runtime.progress import Meter

PACKAGES = {
    "dict-wn": "*.dict.dz",
    "dict-gcide": "*.dict.dz",
    "dict-foldoc": "*.dict.dz",
    "fortunes": "*.u8",
    "linux-doc-6.1": "*.rst.txt",
    "python3.11-doc": "*.rst.txt",
    "perl-doc": "*.pod",
    "postgresql-doc-15": "*.html",
}
E5 = "intfloat/e5-small-v2"
MOST_WORDS = 16
_EXAMPLE = re.compile(r'"([^"]{15,})"')
_MARKUP = re.compile(r"<[^>]+>|\[[^\]]{0,80}\]|\\[^\\\n]{1,40}\\|[{}`*]")


def texts_of(package, folder):
    unpacked = folder / "text" / package
    if not unpacked.exists():
        unpacked.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", package], cwd=unpacked.parent, check=True)
        archive = next(unpacked.parent.glob(f"{package}_*.deb"))
        subprocess.run(["dpkg-deb", "-x", archive, unpacked], check=True)
    for path in sorted(filter(Path.is_file, unpacked.rglob(PACKAGES[package]))):
        data = path.read_bytes()
        yield (gzip.decompress(data) if path.suffix == ".dz" else data).decode(errors="ignore")


def wordnet(folder):
    """Definitions, and usage examples as queries."""
    flat = " ".join(next(texts_of("dict-wn", folder)).split())
    definitions = re.findall(r" \d+: ([^\"\[]{15,}?)(?:; \"| \[| (?=\d+: ))", flat)
    return set(definitions), set(_EXAMPLE.findall(flat))


def prose(folder):
    """Sentences, cut to at most 16 words. Queries are usage examples and the manuals' titles."""
    sentences, queries = set(), set(sorted(wordnet(folder)[1])[::20])
    for package, pattern in PACKAGES.items():
        for text in texts_of(package, folder):
            if pattern == "*.rst.txt":
                queries.update(re.findall(r"^([A-Z][\w ,'?-]{18,70})\n[-=~]{18}", text, re.M)[:1])
            unquoted = _EXAMPLE.sub("", text) if package == "dict-wn" else text
            for piece in re.split(r"[.?!;:]\s|\n\s*\n", html.unescape(_MARKUP.sub(" ", unquoted))):
                words = piece.split()
                runs = (words[at : at + MOST_WORDS] for at in range(0, len(words), MOST_WORDS))
                sentences.update(" ".join(run) for run in runs if is_prose(run))
    return sentences - queries, queries


def is_prose(words):
    return len(words) >= 4 and sum(word.strip(",").isalpha() for word in words) >= 0.7 * len(words)


def quantized_minilm(documents, queries):
    encoder = Encoder(None, weights="onnx/model_quantized.onnx")
    for texts in (documents, queries):
        parts = (texts[at : at + 50_000] for at in range(0, len(texts), 50_000))
        yield np.vstack([encoder.embed(p, Meter("", len(p), None)).astype("f2") for p in parts])


def hub_model(name, document_prefix="", query_prefix=""):
    def embed(documents, queries):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(name)
        for texts, prefix in ((documents, document_prefix), (queries, query_prefix)):
            yield model.encode(texts, prompt=prefix, normalize_embeddings=True).astype("f2")

    return embed


SETS = {
    "wordnet-minilm": (wordnet, 100_000, 1000, hub_model("sentence-transformers/all-MiniLM-L6-v2")),
    "wordnet-e5": (wordnet, 40_000, 1000, hub_model(E5, "passage: ", "query: ")),
    "prose-mpnet": (prose, 30_000, 900, hub_model("sentence-transformers/all-mpnet-base-v2")),
    "prose-million": (prose, 1_000_000, 1500, quantized_minilm),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SETS), help=", ".join(SETS))
    parser.add_argument("--rows", type=int, help="at most this many rows")
    options = parser.parse_args()
    for name in options.names:
        read, rows, asked, embed = SETS[name]
        counts = options.rows or rows, asked
        documents, queries = (
            random.Random(0).sample(sorted(texts), min(count, len(texts)))
            for texts, count in zip(read(options.folder), counts, strict=True)
        )
        print(f"{name}: {len(documents):,} texts and {len(queries):,} queries", flush=True)
        corpus, vectors = embed(documents, queries)
        np.savez(options.folder / f"{name}.npz", corpus=corpus, queries=vectors)


if __name__ == "__main__":
    main()
