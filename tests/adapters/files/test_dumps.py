"""Text that does not quote is read row for row, and text that does is still read as CSV."""

import csv

import numpy as np
import pandas as pd
import pytest

from meanbit.adapters.files import open_vectors, read_judgements
from meanbit.core.errors import InputError

X = np.random.default_rng(0).normal(size=(60, 10)).astype(np.float32)
IDS = [f"doc{i}" for i in range(len(X))]
LISTS = ["[" + ",".join(map(str, row)) + "]" for row in X]
QUOTES = ['"Opens', "plain", 'closes at 12"', '"', "born in 1990 or 1991", '"', '"a" b', "\\N"]
TEXTS = {
    "quotes": QUOTES,
    "one quote": ["plain"] * 50 + ['"never closed'] + ["plain"] * 9,
    "psql": ["a\\tb", "c\\nd", "e\\\\", '"f\\\\'],
    "sqlite": ["C:\\dir\\", "plain", '"D:\\'],
    "mysql": ["two\\\nlines", "a\\{0}b", '"and\\\nthis', "plain"],
}


def read(tmp_path, content):
    (tmp_path / "v.txt").write_text(content)
    return open_vectors(tmp_path / "v.txt")


def assert_whole(table):
    np.testing.assert_array_equal(table.vectors, X)
    assert table.labels() == IDS


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("separator", "\t|,")
@pytest.mark.parametrize("dump", TEXTS)
def test_a_dump_is_read_row_for_row(tmp_path, dump, separator, order, header):
    texts = [text.format(separator) for text in TEXTS[dump]] * len(X)
    rows = [("id", "text", "embedding")] * header + [*zip(IDS, texts, LISTS, strict=False)]
    assert_whole(read(tmp_path, "".join(separator.join(r[i] for i in order) + "\n" for r in rows)))


@pytest.mark.parametrize("style", [{}, {"doublequote": False, "escapechar": "\\"}])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("order", [["text", "id", "embedding"], ["id", "embedding", "text"]])
def test_quoted_text_may_hold_anything(tmp_path, order, separator, quoting, style):
    texts = [*QUOTES, "a\n1,2,3\n4\t5\t6\n\n(2 rows)\nb", "ends\\\nhere"] * 6
    frame = pd.DataFrame({"id": IDS, "text": texts, "embedding": LISTS})[order]
    assert_whole(read(tmp_path, frame.to_csv(index=False, sep=separator, quoting=quoting, **style)))


@pytest.mark.parametrize(
    ("top", "row", "bottom"),
    [
        (" id | embedding\n----+------\n", " {} | {}\n", "(60 rows)\n\n"),
        ("COPY docs (id, embedding) FROM stdin;\n", "{}\t{}\n", "\\.\n"),
        ("+--+--+\n| id | vec |\n+--+--+\n", "| {} | {} |\n", "+--+--+\n60 rows in set (0 sec)\n"),
        ("id    embedding\n----  ----\n", "{}  {}\n", ""),
    ],
)
def test_what_a_database_shell_prints_around_rows_is_passed_over(tmp_path, top, row, bottom):
    assert_whole(read(tmp_path, top + "".join(map(row.format, IDS, LISTS)) + bottom))


def test_a_list_with_neither_quotes_nor_brackets(tmp_path):
    rows = (f"{name},0.5,{cell[1:-1]}\n" for name, cell in zip(IDS, LISTS, strict=True))
    assert_whole(read(tmp_path, "id,score,embedding\n" + "".join(rows)))


def test_a_quote_as_an_id(tmp_path):
    words = ["the", '"', "of", ",", '"', "and"]
    table = read(tmp_path, pd.DataFrame(X[:6], words).to_string(header=False))
    assert table.labels() == words


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"a\tx\t\\N\nb\ty\t{LISTS[0]}\nc\tz\t{LISTS[1]}\n", "line (1|2) has no vector"),
        (f"id\tvec\na\terror\nb\t{LISTS[0]}\n", "line 2 has no vector in 'vec'"),
        (f'a\t{LISTS[0]}\t"x\nb\t\\N\ty\nc\t{LISTS[1]}\tz\n', "line 2 has no vector"),
        (f"a,x,{LISTS[0]}\nb,y,z,{LISTS[1]}\nc,x,{LISTS[2]}\n", "line 2 has 4 columns"),
        (f"a|x|{LISTS[0]}\nb|y\nz|{LISTS[1]}\nc|x|{LISTS[2]}\n", "line 2 has 2 columns"),
        ("id,t,n,d0,d1,x\na,t,5,.1,.2,\nb,t,u,5,.1,.2,\nc,t,5,.1,.2,\n", "line 3 has 7 columns"),
        (f"id\tvec\n1\t{LISTS[0]}\n\\N\t{LISTS[1]}\n", "vector 2 has no id"),
        ("a,0.1;0.2;0.3\nb,0.4;0.5;0.6\nc,0.7;0.8;0.9\n", "one separator"),
        ("d0,d1\n.1,.2\n,\n.3,.4\n", "line 3 is empty"),
        (",\n.1,.2\n.3,.4\n.5,.6\n", "line 1 is empty"),
        (f'embedding\n""\n"{LISTS[0]}"\n', "line 2 is empty"),
        (f"{LISTS[0]}\n\n{LISTS[1]}\n", "line 2 is empty"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content", ["id,d0,d1\n0,.1,.2\n,,\n1,.3,.4\n", ",\nd0,d1\n.1,.2\n\n.3,.4\n,\n"]
)
def test_empty_rows_that_shift_no_id_are_passed_over(tmp_path, content):
    table = read(tmp_path, content)
    np.testing.assert_allclose(table.vectors, [[0.1, 0.2], [0.3, 0.4]])
    assert table.labels() == ["0", "1"]


def test_a_dump_of_judgements_is_read_row_for_row(tmp_path):
    rows = "".join(f"q{i}\t{text}\td{i}\t1\n" for i, text in enumerate(QUOTES))
    (tmp_path / "q.tsv").write_text("qid\tnote\tdocid\trel\n" + rows + "(8 rows)\n")
    assert read_judgements(tmp_path / "q.tsv") == {f"q{i}": {f"d{i}": 1} for i in range(8)}


def test_quotes_in_judgements_join_only_broken_lines(tmp_path):
    (tmp_path / "q.csv").write_text('query,doc\n"open,d1\nat 12",d2\n"two\nlines",d3\n')
    expected = {'"open': {"d1": 1}, 'at 12"': {"d2": 1}, "two\nlines": {"d3": 1}}
    assert read_judgements(tmp_path / "q.csv") == expected
