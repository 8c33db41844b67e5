import numpy as np
import pytest

import meanbit
from meanbit.core.checks import MAX_DIM, as_ids, as_vectors
from meanbit.core.errors import InputError, MissingExtra, require


def spoiled(rows, value, row=3):
    rows = rows.copy()
    rows[row] = value
    return rows


BAD = {
    "NaN": (lambda x: spoiled(x, np.nan), "row 3 has NaN"),
    "infinity": (lambda x: spoiled(x, -np.inf), "row 3 has infinity"),
    "past float32": (lambda x: spoiled(x.astype("f8"), 1e200), "row 3 is longer"),
    "empty": (lambda x: x[:0], "empty"),
    "packed": (lambda x: np.packbits(x > 0, axis=1), "packed bits"),
    "signed bytes": (lambda x: np.packbits(x > x.mean(0), axis=1).view("i1"), "packed bits"),
    "sparse bits": (lambda x: np.packbits(x > x.mean(0) + x.std(0), axis=1), "packed bits"),
    "bits": (lambda x: x > 0, "these are bits"),
    "packed as floats": (lambda x: np.packbits(x > x.mean(0), axis=1).astype("f4"), "packed bits"),
    "ragged": (lambda x: [*x[:3].tolist(), [1.0]], "row 3 has 1 dimensions"),
    "text": (lambda x: x.astype(str), "real numbers"),
    "three axes": (lambda x: x[None], "shape"),
}


@pytest.fixture(scope="module")
def index(cone):
    index = meanbit.Index(meanbit.fit(cone(300, 64), scores="original"))
    index.add(cone(300, 64))
    return index


@pytest.mark.parametrize("name", BAD)
def test_bad_rows_are_named_at_every_entrance_and_nothing_is_written(cone, index, name):
    spoil, message = BAD[name]
    rows = spoil(cone(100, 64))
    entrances = [index.add, index.search, index.space.encode, index.space.documents]
    for call in [*entrances, lambda x: meanbit.fit(x, scores="original")]:
        with pytest.raises(InputError, match=message):
            call(rows)
    assert len(index) == 300


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_a_single_query_is_checked_too(index, value):
    with pytest.raises(InputError, match="queries: row 0"):
        index.search(np.full(64, value, np.float32))


def test_centred_scores_refuse_a_zero_vector(cone):
    rows = cone(100, 64)
    space = meanbit.fit(rows, scores="centred", codec=None)
    for call in (space.documents, space.queries, lambda x: meanbit.fit(x, scores="centred")):
        with pytest.raises(InputError, match="row 3 is a zero vector"):
            call(spoiled(rows, 0))


@pytest.mark.parametrize("nothing", [0, 1e-25])
def test_a_zero_vector_has_cosine_zero_and_teaches_nothing(cone, nothing):
    rows = cone(100, 64)
    gapped = spoiled(rows, nothing)
    space = meanbit.fit(gapped, scores="original")
    assert space == meanbit.fit(np.delete(rows, 3, 0), scores="original")
    scores = space.score(gapped, gapped)
    assert not scores[3].any() and not scores[:, 3].any()
    assert np.isfinite(space.decode(space.encode(gapped))).all()


@pytest.mark.parametrize(("dtype", "middle"), [("i1", 0), ("u1", 128)])
def test_byte_embeddings_are_taken_as_numbers(dtype, middle):
    rows = np.random.default_rng(0).normal(middle, 35, (300, 64))
    rows = rows.clip(middle - 128, middle + 127).astype(dtype)
    index = meanbit.Index(meanbit.fit(rows, scores="original", metric="euclid"))
    assert index.space == meanbit.fit(rows.astype("f4"), scores="original", metric="euclid")
    index.add(rows)
    assert index.search(rows[7], 1)[1].tolist() == [[7]]


def test_fit_names_a_bad_row_that_it_would_not_have_sampled():
    rows = np.random.default_rng(0).standard_normal((300_000, 4))
    with pytest.raises(InputError, match="row 299999 has NaN"):
        meanbit.fit(spoiled(rows, np.nan, -1), scores="original")


def test_wrong_width_and_too_many_dimensions(index):
    with pytest.raises(InputError, match="65 dimensions, expected 64"):
        index.add(np.ones((2, 65)))
    with pytest.raises(InputError, match="8,192"):
        as_vectors(np.ones((1, MAX_DIM + 1)))


@pytest.mark.parametrize(
    "form", ["f2", "f8", "fortran", "strided", "list", "read-only", "big-endian"]
)
def test_every_array_form_gives_the_same_hits_and_stays_unchanged(cone, index, form):
    rows = cone(5, 64, 1).astype("f2").astype("f4")
    given = {
        "fortran": np.asfortranarray(rows),
        "strided": np.repeat(rows, 2, axis=1)[:, ::2],
        "list": rows.tolist(),
        "read-only": np.frombuffer(rows.tobytes(), "f4").reshape(rows.shape),
        "big-endian": rows.astype(">f4"),
    }.get(form)
    given = rows.astype(form) if given is None else given
    np.testing.assert_array_equal(index.search(given)[1], index.search(rows)[1])
    np.testing.assert_array_equal(index.search(given[0])[1], index.search(rows)[1][:1])
    np.testing.assert_array_equal(index.space.encode(given), index.space.encode(rows))
    np.testing.assert_array_equal(given, rows)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([4, 7, 4], "row 2 is a duplicate of id 4"),
        ([1, -1, 2], "row 1 is -1"),
        ([1, 2], "2 for 3 rows"),
        (["a", "b", "c"], "whole numbers"),
        ([1.5, 2, 3], "whole numbers"),
        (np.array([1, 2, 2**63], np.uint64), "row 2 is 9223372036854775808"),
    ],
)
def test_bad_ids(ids, message):
    with pytest.raises(InputError, match=message):
        as_ids(ids, 3, unique=True)


@pytest.mark.parametrize("k", [0, -1, 2.5, True, 100_001])
def test_bad_k(index, k):
    with pytest.raises(InputError, match="k must be"):
        index.search(np.ones(64), k)


def test_a_missing_package_names_the_command():
    with pytest.raises(MissingExtra, match=r'pip install "\.\[qdrant\]"'):
        require("a_package_that_nobody_has", extra="qdrant")
