"""A source's files are all found, and none is ever changed."""

import json
import shutil

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from meanbit.adapters.faiss import read_index, wrap, write_index
from meanbit.adapters.registry import open_store
from meanbit.core.arrays.exact import unit
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, plan, rollback, verify

ROWS = 300
FLAGS = {"scores": "original", "codec": "rotated"}
PLAIN = [
    "Flat",
    "IDMap2,Flat",
    "HNSW8",
    "IVF4,Flat",
    "L2norm,Flat",
    "SQ8",
    "SQ8,RFlat",
    "IVF4,PQ8x4fs",
]
ON_DISK = ["IVF4,Flat", "IDMap,IVF4,Flat", "RR32,IVF4,SQ8", "IVF4,SQ8,RFlat"]


@pytest.fixture
def rows(vectors):
    return vectors[:ROWS]


def write_plain(factory, rows, path, lists=None):
    index = faiss.index_factory(32, factory, faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    if lists:
        owner = faiss.extract_index_ivf(getattr(index, "base_index", index))
        on_disk = faiss.OnDiskInvertedLists(owner.nlist, owner.code_size, str(lists))
        on_disk.this.disown()
        owner.replace_invlists(on_disk, True)
    index.add_with_ids(rows, np.arange(len(rows))) if "IDMap" in factory else index.add(rows)
    faiss.write_index(index, str(path))
    return index


def write_source(kind, name, rows, folder):
    path = folder / (f"docs.{name}" if kind == "table" else "docs")
    if kind == "plain" or kind == "on-disk":
        write_plain(name, rows, path, kind == "on-disk" and folder / "docs.ivfdata")
    elif kind == "upgraded":
        plain = faiss.IndexFlatIP(32)
        plain.add(rows)
        faiss.write_index(plain, str(folder / "first.faiss"))
        if name == "stream":
            write_index(wrap(plain, scores="original"), path)
        else:
            flags = {"index": FLAGS, "floats": {"scores": "centred"}}
            migrate(folder / "first.faiss", to=path, **flags.get(name, {**FLAGS, "index": name}))
    elif name == "npy":
        np.save(path, rows)
    elif name == "npz":
        np.savez(path, vectors=rows, ids=np.arange(ROWS))
    elif name == "fvecs":
        np.hstack([np.full((ROWS, 1), 32, np.int32), rows.view(np.int32)]).tofile(path)
    elif name == "csv":
        np.savetxt(path, rows, delimiter=",")
    elif name == "jsonl":
        records = ({"id": row, "embedding": rows[row].tolist()} for row in range(ROWS))
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        pq.write_table(pa.table({"id": range(ROWS), "embedding": rows.tolist()}), path)
    return path


@pytest.mark.filterwarnings("ignore:.*lossy")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("plain", name) for name in PLAIN),
        *(("on-disk", name) for name in ON_DISK),
        *(("upgraded", name) for name in ("index", "binary-ivf", "floats", "stream")),
        *(("table", name) for name in ("npy", "npz", "fvecs", "csv", "jsonl", "parquet")),
    ],
)
def test_no_step_changes_a_byte_of_the_source(rows, tmp_path, kind, name):
    (folder := tmp_path / "source").mkdir()
    source, to = write_source(kind, name, rows, folder), str(folder / "target")
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def write_to_target():
        index = read_index(to)
        index.upsert(rows[:2], [7, ROWS])
        write_index(index, to)

    def wrap_and_write():
        if kind != "table":
            held = wrap(source) if kind == "upgraded" else faiss.read_index(str(source))
            wrap(held, scores=None if kind == "upgraded" else "centred").add(rows[:1])

    for step in (
        lambda: plan(source),
        lambda: migrate(source, to=to, **FLAGS),
        lambda: verify(source, to=to),
        lambda: cutover(source, to=to),
        write_to_target,
        lambda: rollback(source, to=to),
        wrap_and_write,
    ):
        assert getattr(step(), "ok", True)
        assert [file for file, content in files.items() if file.read_bytes() != content] == []

    (copy,) = (path for path in folder.glob("target.restored*") if path.suffix != ".meanbit")
    (folder / "docs.ivfdata").unlink(missing_ok=True)
    restored = open_store(copy).open(None)
    found = restored.read([3, 7, ROWS]).vectors
    assert restored.count() == ROWS + 1
    expected = unit(rows) if "L2norm" in name else rows
    np.testing.assert_allclose(found, expected[[3, 0, 1]], atol=0.2 if "PQ" in name else 0.01)


def read_all(path):
    return open_store(path).open(None).scan(None, ROWS)[0].vectors


@pytest.mark.parametrize(
    "lists", ["{}/docs.ivfdata", "{}/parts/lists", "docs.ivfdata", "parts/lists"]
)
@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_lists_are_found_wherever_the_folder_goes(rows, tmp_path, monkeypatch, lists, carry):
    ((first := tmp_path / "first") / "parts").mkdir(parents=True)
    monkeypatch.chdir(first)
    write_plain("IVF4,Flat", rows, first / "docs", lists.format(first))
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(read_all(first / "docs"), rows)
    carry(first, tmp_path / "second")
    np.testing.assert_array_equal(read_all(tmp_path / "second" / "docs"), rows)


@pytest.mark.parametrize("damage", ["missing", "empty", "short", "blank", "another"])
def test_lists_that_are_not_whole_are_named(rows, tmp_path, damage):
    write_plain("IVF4,Flat", rows, path := tmp_path / "docs", lists := tmp_path / "docs.ivfdata")
    content = lists.read_bytes()
    if damage == "missing":
        lists.unlink()
    elif damage == "another":
        (tmp_path / "copy").mkdir()
        path = shutil.copy(path, tmp_path / "copy")
        (tmp_path / "copy" / lists.name).write_bytes(content[::-1])
    else:
        lists.write_bytes(
            {"empty": b"", "short": content[:-8], "blank": bytes(len(content))}[damage]
        )
    with pytest.raises(InputError, match=r"docs\.ivfdata"):
        read_all(path)


@pytest.mark.parametrize("rewritten", ["docs", "docs.ivfdata"])
def test_a_part_that_is_rewritten_while_open_is_named(rows, tmp_path, rewritten):
    write_plain("IVF4,Flat", rows, tmp_path / "docs", tmp_path / "docs.ivfdata")
    source = open_store(tmp_path / "docs").open(None)
    (tmp_path / rewritten).write_bytes(b"")
    for call in (lambda: source.read([5]), lambda: source.search(rows[:1], 1)):
        with pytest.raises(InputError, match=f"{rewritten} changed while"):
            call()


def test_an_index_saved_without_its_vectors_is_refused(build, tmp_path):
    graph, lists = build("HNSW8"), build("IVF4,Flat")
    faiss.write_index(graph, str(tmp_path / "storage"), faiss.IO_FLAG_SKIP_STORAGE)
    lists.replace_invlists(None, False)
    faiss.write_index(lists, str(tmp_path / "invlists"))
    for part in ("storage", "invlists"):
        with pytest.raises(InputError, match=f"without its {part}"):
            read_all(tmp_path / part)


def test_an_index_that_faiss_has_mapped_is_wrapped(rows, tmp_path):
    write_plain("IVF4,Flat", rows, tmp_path / "docs")
    mapped = faiss.read_index(str(tmp_path / "docs"), faiss.IO_FLAG_MMAP)
    np.testing.assert_array_equal(wrap(mapped, scores="original").reconstruct_n(), rows)
