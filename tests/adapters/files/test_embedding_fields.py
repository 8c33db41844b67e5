"""The field that is plainly the embedding is decoded or refused, and nothing stands in for it."""

import json
from base64 import b64encode

import numpy as np
import pandas as pd
import pytest

from meanbit.adapters.files import open_vectors, read_vectors
from meanbit.core.errors import InputError

X = np.random.default_rng(0).normal(size=(50, 24)).astype("<f4")
NAMES = [f"doc-{i}" for i in range(len(X))]
FORMATS = ("jsonl", "json", "csv", "tsv", "parquet")


def packed(row):
    return b64encode(row.tobytes()).decode()


def save(path, records):
    frame = pd.DataFrame(records) if path.suffix == ".parquet" else pd.json_normalize(records)
    if path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, records)))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records))
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="," if path.suffix == ".csv" else "\t")
    return path


def documents(embeddings, key="embedding"):
    return [
        {
            "id": NAMES[i],
            "status": 200,
            "price": i + 0.99,
            "created": 1.7e9 + i / 8,
            "top1": 0.5,
            "top5": 0.75,
            "place": [52.5, 13.4],
            "token_ids": [101, i, 102],
            "sha": f"{i:064x}",
            "embedding_model": "small",
            "embedding_error": None,
            key: embedding,
        }
        for i, embedding in enumerate(embeddings)
    ]


def reply(name, embeddings):
    data = [{"index": i, "embedding": each} for i, each in enumerate(embeddings)]
    body = {"data": data[::-1], "usage": {"prompt_tokens": 8, "total_tokens": 8}}
    response = {"status_code": 200, "body": body} if data else None
    return {"id": f"request-{name}", "custom_id": name, "response": response}


DECODED = {
    "base64": packed,
    "hex": lambda row: row.tobytes().hex(),
    "bytea": lambda row: "\\x" + row.tobytes().hex(),
    "json": lambda row: json.dumps(row.tolist()),
    "array": lambda row: "{" + ",".join(map(str, row)) + "}",
    "values": lambda row: {"values": row.tolist(), "statistics": {"tokens": 7, "norm": 1.5}},
    "wrapped": lambda row: {"$binary": {"base64": packed(row), "subType": "00"}},
    "strings": lambda row: str([*map(str, row)]),
    "typed array": lambda row: dict(zip(map(str, range(len(row))), row.tolist(), strict=True)),
}
REFUSED = {
    "null": lambda row: None,
    "float16": lambda row: packed(row.astype("<f2")),
    "float64": lambda row: packed(row.astype("<f8")),
    "widened float16": lambda row: packed(row.astype("<f2").astype("<f8")),
    "big-endian": lambda row: packed(row.astype(">f4")),
    "int8": lambda row: packed((row * 30).astype("i1")),
    "type name": lambda row: "System.Single[]",
    "spaced integers": lambda row: " ".join(str(int(value * 30)) for value in row),
    "semicolons": lambda row: ";".join(map(str, row)),
    "typed items": lambda row: [{"$numberDouble": str(value)} for value in row],
    "tokens": lambda row: row.reshape(3, -1).tolist(),
    "sparse": lambda row: {"indices": [*range(len(row))], "values": row.tolist()},
    "shaped": lambda row: {"shape": [1, 24], "data": packed(row.astype("<f2"))},
}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("form", DECODED)
def test_an_encoded_embedding_is_decoded(tmp_path, form, suffix):
    table = open_vectors(save(tmp_path / f"v.{suffix}", documents(map(DECODED[form], X))))
    np.testing.assert_array_equal(table.vectors, X)
    assert table.labels() == NAMES


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("form", REFUSED)
def test_any_other_embedding_is_refused_by_name(tmp_path, form, suffix):
    path = save(tmp_path / f"v.{suffix}", documents(map(REFUSED[form], X), "textEmbedding"))
    with pytest.raises(InputError, match="'textEmbedding"):
        read_vectors(path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_scalars_alone_are_no_vector(tmp_path, suffix):
    few = [{"id": i, "price": i + 0.99, "rating": 4.5 - i / 20} for i in range(20)]
    counts = [{f"{letter}_count": 100 + i % 7 for letter in "abcdefghij"} for i in range(20)]
    for records in few, counts:
        with pytest.raises(InputError, match="dim0, dim1"):
            read_vectors(save(tmp_path / f"v.{suffix}", records))


@pytest.mark.parametrize("suffix", FORMATS)
def test_numbered_coordinates_are_not_passed_over_for_a_short_list(tmp_path, suffix):
    records = pd.DataFrame(X).add_prefix("dim").assign(place=[[52.5, 13.4]] * len(X))
    path = save(tmp_path / f"v.{suffix}", records.to_dict("records"))
    with pytest.raises(InputError, match="'place', 'dim'"):
        read_vectors(path)
    np.testing.assert_array_equal(read_vectors(path, column="dim"), X)


def test_a_time_beside_unnamed_coordinates_is_refused(tmp_path):
    np.savetxt(tmp_path / "v.txt", np.column_stack([X, 1.7e9 + np.arange(len(X)) / 8]))
    with pytest.raises(InputError, match="number 25 of each vector"):
        read_vectors(tmp_path / "v.txt")


def test_a_node_buffer_is_decoded(tmp_path):
    buffers = ({"type": "Buffer", "data": [*row.tobytes()]} for row in X)
    np.testing.assert_array_equal(read_vectors(save(tmp_path / "v.jsonl", documents(buffers))), X)


def test_bytes_in_parquet_are_decoded(tmp_path):
    path = save(tmp_path / "v.parquet", documents(row.tobytes() for row in X))
    np.testing.assert_array_equal(read_vectors(path), X)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
@pytest.mark.parametrize("encode", [packed, np.ndarray.tolist])
def test_each_embedding_of_a_reply_gets_an_id(tmp_path, encode, suffix):
    parts = {"a": X[:3], "b": X[3:4], "c": X[4:6]}
    replies = [reply(name, map(encode, rows)) for name, rows in parts.items()]
    table = open_vectors(save(tmp_path / f"v.{suffix}", replies))
    np.testing.assert_array_equal(table.vectors, X[:6])
    assert table.labels() == ["a:0", "a:1", "a:2", "b", "c:0", "c:1"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_pages_of_embeddings_keep_their_ids(tmp_path, suffix):
    pages = [
        {"ids": NAMES[i : i + 7], "embeddings": X[i : i + 7].tolist()} for i in range(0, 50, 7)
    ]
    table = open_vectors(save(tmp_path / f"v.{suffix}", pages))
    np.testing.assert_array_equal(table.vectors, X)
    assert table.labels() == NAMES


@pytest.mark.parametrize("failed", [0, 45])
def test_a_failed_request_is_named(tmp_path, failed):
    replies = [reply(name, [X[i].tolist()] * (i != failed)) for i, name in enumerate(NAMES)]
    with pytest.raises(InputError, match=f"line {failed + 1} has no '.*embedding'"):
        read_vectors(save(tmp_path / "v.jsonl", replies))


def test_one_record_with_another_matrix(tmp_path):
    path = save(
        tmp_path / "v.json", {"id": "a", "boxes": [[1, 2], [3, 4]], "vector": X[0].tolist()}
    )
    np.testing.assert_array_equal(read_vectors(path), X[:1])


def test_no_other_matrix_of_an_archive_stands_in(tmp_path):
    np.savez(tmp_path / "v.npz", embeddings=[packed(row) for row in X], prices=X[:, :2])
    with pytest.raises(InputError, match="'embeddings'"):
        read_vectors(tmp_path / "v.npz")


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_are_embeddings_unless_they_are_packed_bits(tmp_path, suffix, dtype):
    path, values = tmp_path / f"v.{suffix}", np.random.default_rng(0).normal(size=(1025, 64))
    write = {
        "npy": lambda rows: np.save(path, rows),
        "npz": lambda rows: np.savez(path, embeddings=rows, ranges=X[:2]),
        "parquet": lambda rows: pd.DataFrame({"embedding": list(rows)}).to_parquet(path),
    }[suffix]
    write(quantized := (values * 25 + 128 * (dtype is np.uint8)).astype(dtype))
    np.testing.assert_array_equal(read_vectors(path), quantized)
    write(np.packbits(values > 0, axis=1).view(dtype))
    with pytest.raises(InputError, match="packed bits"):
        read_vectors(path)
