import numpy as np
import pytest

from meanbit.adapters.chroma.layouts.compact import names
from meanbit.adapters.chroma.stored.records import Packing


@pytest.mark.parametrize("dim", [1, 2, 7, 168, 169, 384, 750, 751, 1001, 1536, 4096])
def test_packing_is_exact_and_within_quotas(dim):
    random, packing = np.random.default_rng(dim), Packing(dim)
    vectors = random.normal(size=(3, dim)).astype(np.float32)
    codes = random.integers(256, size=(3, -(-dim // 8)), dtype=np.uint8)
    for given in ([code.tobytes() for code in codes], []):
        records = packing.pack("abc", vectors, given)
        np.testing.assert_array_equal(packing.vectors("abc", records).vectors, vectors)
        assert packing.code("b", records[1]) == (given[1] if given else b"")
        assert packing.vectors("bac", records).sound.tolist() == [False, False, True]
        assert all(len(value) <= 4096 for value in records[0].values())


@pytest.mark.parametrize("dim", [9, 200])
def test_a_fuzzed_record_is_refused_or_gives_its_own_vector(dim):
    random, packing = np.random.default_rng(0), Packing(dim)
    vectors = random.normal(size=(2, dim)).astype(np.float32)
    record, other = packing.pack("ab", vectors, [b"codes"] * 2)
    refused = 0
    for _ in range(600):
        key = random.choice(packing.keys)
        text, at = record[key], random.integers(len(record[key]))
        choices = [None, 3, ["a"], "é" * 20, text[:at], text[:at] + "/" * 8 + text[at + 8 :]]
        choices += [other[key], text.lower(), text[::-1], text[:at] + "A" * (len(text) - at)]
        harmed = record | {key: choices[random.integers(len(choices))]}
        (vector,), (sound,) = packing.vectors(["a"], [harmed])
        np.testing.assert_array_equal(vector, vectors[0] * sound)
        refused += not sound
    assert refused > 500


def test_unsealed_records_are_read_unless_their_pieces_are_mixed():
    packing, vectors = Packing(200), np.arange(400, dtype=np.float32).reshape(2, 200)
    sealed = packing.pack("ab", vectors)
    old = [{key: text.partition(".")[0] for key, text in record.items()} for record in sealed]
    np.testing.assert_array_equal(packing.vectors("ab", old).vectors, vectors)
    mixed = [record | {key: old[1][key]} for record in (old[0], sealed[0]) for key in packing.keys]
    assert not packing.vectors("aaaa", mixed).sound.any()


@pytest.mark.parametrize("buckets", [2**62, 500])
def test_the_name_table_agrees_with_a_dict(monkeypatch, buckets):
    hashes = names._hashes
    monkeypatch.setattr(names, "_hashes", lambda texts: hashes(texts) % buckets)
    random, table, model = np.random.default_rng(0), names.NameTable(), {}
    for round_ in range(14):
        numbers = random.choice(6000, 700, replace=False)
        batch = [f"{n // 3}{('', chr(0), 'é' * 30)[n % 3]}" for n in numbers]
        assert table.keys(batch).tolist() == [model.get(name, -1) for name in batch]
        keys = 1000 * round_ + np.arange(700)
        table.enter(keys, batch)
        model |= zip(batch, keys.tolist(), strict=True)
        assert table.names(keys) == batch
        if round_ == 8:
            table = table.only(np.sort(list(model.values())))
