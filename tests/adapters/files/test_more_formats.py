"""Shards, safetensors, benchmark formats, word2vec, gzip and Cohere's replies."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

from meanbit import InputError
from meanbit.adapters.files import open_vectors, read_vectors
from meanbit.migrate import diagnose

ROWS = np.random.default_rng(0).normal(size=(60, 20)).astype("f4")


@pytest.mark.parametrize("suffix", [".npy", ".parquet"])
def test_shards_are_one_table_in_the_order_of_their_numbers(tmp_path, suffix):
    frame = pd.DataFrame({"embedding": list(ROWS)})
    for number in range(12):
        file, part = tmp_path / f"part-{number}{suffix}", slice(5 * number, 5 * number + 5)
        np.save(file, ROWS[part]) if suffix == ".npy" else frame[part].to_parquet(file)
    (tmp_path / "_SUCCESS").touch()
    table = open_vectors(tmp_path)
    np.testing.assert_array_equal(table.vectors, ROWS)
    assert table.ids.tolist() == list(range(60)) and diagnose(tmp_path).diagnosis.rows == 60
    np.save(tmp_path / "queries.npy", ROWS)
    with pytest.raises(InputError, match="differ in more than a number"):
        open_vectors(tmp_path)


def test_shards_of_another_width_are_named(tmp_path):
    np.save(tmp_path / "0.npy", ROWS)
    np.save(tmp_path / "1.npy", ROWS[:, 1:])
    with pytest.raises(InputError, match=r"1\.npy has 19 dimensions"):
        open_vectors(tmp_path)


def test_safetensors_with_ids_queries_and_bfloat16(tmp_path):
    save_file(
        {"embeddings": ROWS, "queries": ROWS[:3], "ids": np.arange(60) * 2},
        file := tmp_path / "a.safetensors",
    )
    assert open_vectors(file).ids[-1] == 118 and len(read_vectors(file, role="queries")) == 3
    header = json.dumps(
        {"x": {"dtype": "BF16", "shape": [60, 20], "data_offsets": [0, 2400]}}
    ).encode()
    file.write_bytes(
        len(header).to_bytes(8, "little") + header + ROWS.view("<u2")[:, 1::2].tobytes()
    )
    np.testing.assert_allclose(read_vectors(file), ROWS, rtol=0.01)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole safetensors"):
        read_vectors(file)


def test_benchmark_formats(tmp_path):
    counts = np.abs(20 * ROWS).astype("u1")
    contents = {
        "a.fbin": (np.array([60, 20], "<u4").tobytes() + ROWS.tobytes(), ROWS),
        "a.bvecs": (b"".join(b"\x14\0\0\0" + row.tobytes() for row in counts), counts),
    }
    for name, (content, expected) in contents.items():
        (tmp_path / name).write_bytes(content)
        np.testing.assert_array_equal(read_vectors(tmp_path / name), expected)
        (tmp_path / name).write_bytes(content[:-1])
        with pytest.raises(InputError, match="cut short"):
            read_vectors(tmp_path / name)


@pytest.mark.parametrize("name", ["a.txt", "a.VEC.gz"])
def test_word2vec_with_awkward_words(tmp_path, name):
    words = ['"', ",", "1.0", "1", *(f"w{n}" for n in range(56))]
    lines = [f"{word} {' '.join(map(str, row))} \n" for word, row in zip(words, ROWS, strict=True)]
    pack = gzip.compress if name.endswith("gz") else bytes
    (tmp_path / name).write_bytes(pack("".join(["60 20\n", *lines]).encode()))
    table = open_vectors(tmp_path / name)
    np.testing.assert_array_equal(table.vectors, ROWS)
    assert table.labels() == words
    (tmp_path / name).write_bytes(pack("".join(["60 20\n", *lines[1:]]).encode()))
    with pytest.raises(InputError, match="counts 60 words"):
        open_vectors(tmp_path / name)


@pytest.mark.parametrize(
    "kinds", [ROWS.tolist(), {"int8": [[1] * 20] * 60, "float": ROWS.tolist()}]
)
def test_a_gzipped_reply_of_coheres(tmp_path, kinds):
    reply = {"id": "a", "embeddings": kinds, "texts": ["t"] * 60, "meta": {"api_version": {}}}
    (file := tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(reply).encode()))
    np.testing.assert_array_equal(read_vectors(file), ROWS)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot read"):
        read_vectors(file)


@pytest.mark.parametrize(
    ("start", "said"), [(b"\x89HDF", "format is unknown"), (b"IxFI", "damaged")]
)
def test_an_unknown_format_is_not_called_damaged(tmp_path, start, said):
    (tmp_path / "file.bin").write_bytes(start + bytes(9))
    with pytest.raises(InputError, match=said):
        diagnose(tmp_path / "file.bin")
