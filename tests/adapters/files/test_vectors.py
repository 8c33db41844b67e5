import json

import numpy as np
import pandas as pd
import pytest

from meanbit.adapters.files import open_vectors, read_vectors
from meanbit.core.checks import MAX_DIM, as_vectors
from meanbit.core.errors import InputError

X = np.random.default_rng(0).normal(size=(60, 12)).astype(np.float16).astype(np.float32)
IDS = np.arange(60) * 3 + 100
NAMES = [f"doc-{i}" for i in IDS]
WIDE = pd.DataFrame(X.astype(np.float64))
NAMED = WIDE.add_prefix("dim_").assign(id=IDS, year=1990 + IDS % 7, price=IDS / 7, text="a; b, c")
LISTS = pd.DataFrame({"doc_id": NAMES, "text": 'one, "two"\nthree', "Embedding": X.tolist()})


def fvecs(path):
    np.column_stack([np.full(len(X), X.shape[1], np.int32).view(np.float32), X]).tofile(path)


def json_lines(records):
    return lambda path: path.write_text("".join(json.dumps(r) + "\n\n" for r in records))


def titled(path):
    table = NAMED.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    path.write_text("Embeddings 2024;;\r\n;;\r\n" + table.upper() + ";;\r\n", encoding="utf-8-sig")


REPLIES = [
    {
        "id": f"request-{row[0]}",
        "custom_id": name,
        "response": {"body": {"data": [{"index": 0, "embedding": row}]}},
    }
    for name, row in zip(NAMES, X.tolist(), strict=True)
]
CHROMA = {"ids": NAMES, "embeddings": X.tolist(), "uris": None, "included": ["embeddings"]}
MONGO = [{"_id": {"$oid": name}, "v": row} for name, row in zip(NAMES, X.tolist(), strict=True)]
EXPORTS = {
    "half.npy": (lambda p: np.save(p, X.astype(np.float16)), None),
    "fortran.npy": (lambda p: np.save(p, np.asfortranarray(X, dtype=">f8")), None),
    "stacked.npy": (lambda p: np.save(p, X[:, None]), None),
    "several.npz": (lambda p: np.savez_compressed(p, corpus=X, queries=X[:3], ids=IDS), IDS),
    "names.npz": (lambda p: np.savez(p, X, ids=NAMES), NAMES),
    "base.fvecs": (fvecs, None),
    "index.csv": (WIDE.to_csv, np.arange(60)),
    "numbered.CSV": (lambda p: WIDE.to_csv(p, index=False), None),
    "bare.csv": (lambda p: WIDE.to_csv(p, index=False, header=False), None),
    "bare-index.csv": (lambda p: WIDE.set_axis(IDS).to_csv(p, header=False), IDS),
    "numbered-id.csv": (lambda p: WIDE.assign(id=IDS).to_csv(p), IDS),
    "named.csv": (NAMED.to_csv, IDS),
    "sorted.csv": (lambda p: NAMED[sorted(NAMED)].to_csv(p), IDS),
    "titled.csv": (titled, IDS),
    "joined.csv": (lambda p: p.write_text(NAMED[:9].to_csv() + NAMED[9:].to_csv()), IDS),
    "concat.csv": (lambda p: WIDE.set_axis(IDS % 7).to_csv(p), None),
    "foreign-key.csv": (lambda p: WIDE.assign(user_id=IDS % 7).to_csv(p, index=False), None),
    "lists.csv": (LISTS.to_csv, NAMES),
    "arrays.csv": (lambda p: LISTS.assign(Embedding=list(X)).to_csv(p), NAMES),
    "scalars.csv": (lambda p: LISTS.assign(Embedding=[list(x) for x in X]).to_csv(p), NAMES),
    "only-lists.csv": (lambda p: LISTS[["Embedding"]].to_csv(p, index=False), None),
    "savetxt.txt": (lambda p: np.savetxt(p, np.column_stack([IDS, X])), IDS),
    "words.tsv": (lambda p: WIDE.set_axis(NAMES).to_csv(p, sep="\t", header=False), NAMES),
    "lists.jsonl": (json_lines(X.tolist()), None),
    "records.jsonl": (json_lines(LISTS.to_dict("records")), NAMES),
    "wide.jsonl": (json_lines(NAMED.to_dict("records")), IDS),
    "replies.jsonl": (json_lines(REPLIES), NAMES),
    "map.json": (lambda p: p.write_text(json.dumps(dict(LISTS.values[:, ::2]))), NAMES),
    "columns.json": (LISTS.to_json, NAMES),
    "one-column.json": (LISTS[["Embedding"]].set_axis(IDS).to_json, IDS),
    "split.json": (lambda p: LISTS.to_json(p, orient="split"), NAMES),
    "wide-split.json": (lambda p: WIDE.set_axis(IDS).to_json(p, orient="split"), IDS),
    "index.json": (lambda p: LISTS.to_json(p, orient="index"), NAMES),
    "chroma.json": (lambda p: p.write_text(json.dumps(CHROMA)), NAMES),
    "mongo.jsonl": (json_lines(MONGO), NAMES),
    "slice.parquet": (LISTS[["Embedding"]].set_axis(pd.RangeIndex(100, 280, 3)).to_parquet, IDS),
    "lists.parquet": (lambda p: LISTS.to_parquet(p, row_group_size=7), NAMES),
    "wide.parquet": (NAMED.to_parquet, IDS),
    "index.parquet": (lambda p: WIDE.rename(columns=str).set_axis(IDS).to_parquet(p), IDS),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_vectors_and_its_ids(tmp_path, name):
    write, ids = EXPORTS[name]
    write(tmp_path / name)
    np.testing.assert_allclose(read_vectors(tmp_path / name), X, atol=1e-7)
    found = open_vectors(tmp_path / name).ids
    assert found is None if ids is None else found.tolist() == list(ids)


def test_a_column_of_lists_in_memory_is_taken_as_vectors():
    np.testing.assert_array_equal(as_vectors(LISTS["Embedding"]), X)


def test_role_and_column_choose_among_arrays(tmp_path):
    path = tmp_path / "set.npz"
    np.savez(path, corpus=X, queries=X[:3], other=X[:5], ids=IDS, qrels=np.ones((4, 3), int))
    assert open_vectors(path, role="queries").labels() == ["0", "1", "2"]
    assert len(read_vectors(path, column="queries")) == 3
    with pytest.raises(InputError, match=r"no vectors called 'nope'.*'corpus'"):
        read_vectors(path, column="nope")


def test_ids_keep_leading_zeros_and_all_their_digits(tmp_path):
    path = tmp_path / "v.csv"
    path.write_text("id,d0,d1\n007,.5,.25\n7,.1,.2\n")
    assert open_vectors(path).labels() == ["007", "7"]
    path.write_text(f"id,d0,d1\n{2**62 + 1},.5,.25\n")
    assert open_vectors(path).ids.tolist() == [2**62 + 1]


def test_the_widest_vector_fits_in_one_cell(tmp_path):
    wide = np.random.default_rng(0).normal(size=(2, MAX_DIM))
    pd.DataFrame({"embedding": wide.tolist()}).to_csv(tmp_path / "v.csv")
    np.testing.assert_array_equal(read_vectors(tmp_path / "v.csv"), wide.astype(np.float32))


def written(content):
    return lambda path: path.write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )


def cut_short(path):
    np.save(path, X)
    path.write_bytes(path.read_bytes()[:-9])


REFUSALS = {
    "missing.npy": (lambda p: None, "No such file"),
    "v.xlsx": (written("x"), "vectors are read from"),
    "empty.csv": (written("\n\n"), "empty"),
    "header.csv": (written("dim0,dim1\n"), "no numbers"),
    "short.npy": (cut_short, "cut short"),
    "pickled.npy": (lambda p: np.save(p, np.array([[1.0], None], dtype=object)), "pickled"),
    "ids.npy": (lambda p: np.save(p, np.column_stack([IDS, X])), "like an id"),
    "packed.npy": (lambda p: np.save(p, np.packbits(X > 0, axis=1)), "packed"),
    "wide.npy": (lambda p: np.save(p, np.ones(MAX_DIM + 1)), "limit"),
    "two.npz": (lambda p: np.savez(p, a=X, b=X), "could be any of 'a', 'b'"),
    "not.npz": (written("text"), "not a zip"),
    "not.parquet": (written("some text here"), "(?i)parquet"),
    "short.fvecs": (written(np.int32([3, 0, 0]).tobytes()), "cut short"),
    "label.csv": (
        lambda p: WIDE.assign(label=IDS % 2).to_csv(p, header=False, index=False),
        "number 13 of each vector is always whole",
    ),
    "hole.csv": (written("d0,d1,d2\n.1,.2,.3\n.1,,.3\n"), "coordinate 2 on line 3"),
    "blank-column.csv": (written("d0,d1,d2\n.1,.2,\n.1,.4,\n"), "coordinate 3 on line 2"),
    "short-first.csv": (written(".1,.2\n.1,.2,.3\n.4,.5,.6\n"), "line 1 has 2 columns"),
    "nan.csv": (written("d0,d1\n.1,.2\n.1,nan\n"), "row 1"),
    "marks.csv": (written("d0;d1\n0,5;1.234\n"), "both"),
    "letters.csv": (written("a,b,c,d1,d2\n.1,.2,.3,.4,.5\n"), "could be coordinates too"),
    "long.csv": (written("0.5," * 2_000_000), "columns"),
    "gap.csv": (written("d0,d1,d3\n.1,.2,.3\n"), "skip a number"),
    "one.csv": (written("7,0.5,0.25\n"), "id or a coordinate"),
    "elided.csv": (written("embedding\n[0.1 0.2 0.3 ... 0.4 0.5 0.6]\n"), "cut short"),
    "utf16.csv": (written("d0,d1\n.1,.2\n".encode("utf-16")), "UTF-8"),
    "ragged.jsonl": (json_lines([[0.1, 0.2], [0.1]]), "line 3 has 1 numbers"),
    "null.jsonl": (json_lines([{"v": [0.1, 0.2]}, {"v": None}]), "line 3 has no 'v'"),
    "values.json": (lambda p: LISTS.to_json(p, orient="values"), "orient='records'"),
    "wide.json": (WIDE.to_json, "orient='records'"),
    "hole.json": (written('{"v": {"0": [0.1, 0.2], "1": null}}'), "record 2 has no 'v'"),
    "gaps.jsonl": (json_lines([{"v": [None, None]}, {"v": [0.1, 0.2]}]), "coordinate 1 on line 1"),
    "deep.jsonl": (written("[" * 100_000), "nest too deeply"),
    "null.parquet": (
        lambda p: pd.DataFrame({"v": [[0.1, 0.2], None]}).to_parquet(p),
        "row 1 has 0 numbers",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_file_gets_a_message_with_its_name_and_the_cause(tmp_path, name):
    write, cause = REFUSALS[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=cause) as error:
        read_vectors(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    "name",
    [
        "half.npy",
        "several.npz",
        "base.fvecs",
        "named.csv",
        "lists.csv",
        "replies.jsonl",
        "columns.json",
        "split.json",
        "lists.parquet",
    ],
)
def test_damaged_bytes_never_give_another_kind_of_error(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(0)
    EXPORTS[name][0](path)
    whole, refused = np.fromfile(path, np.uint8), 0
    for _ in range(100):
        damaged = whole.copy()
        places = random.integers(-250, 130, random.integers(1, 4))  # where headers and indexes are
        damaged[places] = random.choice(list(b"\0\n\"'(),-.019:;[]{}e\x7f\xff"), len(places))
        damaged.tofile(path)
        try:
            read_vectors(path)
        except InputError:
            refused += 1
    assert refused


def test_bfloat16_bytes_are_not_taken_for_half_as_many_floats(tmp_path, cone):
    halves = (cone(20, 64).view("<u4") >> 16).astype("<u2")
    lines = [json.dumps({"embedding": row.tobytes().hex()}) for row in halves]
    (tmp_path / "docs.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match="no vector in 'embedding'"):
        read_vectors(tmp_path / "docs.jsonl")
