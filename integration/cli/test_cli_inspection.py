import base64
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import faiss
import numpy as np
import pytest

import meanbit


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def pictures(self):
        return {each["alt"]: each["src"] for tag, each in self.tags if tag == "img"}


def test_diagnose_draws_both_histograms_on_one_axis(cli, vectors):
    lines = cli("diagnose", "docs.npy").out.splitlines()
    raw, centred, axis = (
        next(line for line in reversed(lines) if line.startswith(f"{name:>8} "))
        for name in ("raw", "centred", "cosine")
    )

    def middle(line):
        return np.mean([column for column, mark in enumerate(line) if mark == "█"])

    assert middle(raw) == pytest.approx(axis.index("^0.8"), abs=3)
    assert middle(centred) == pytest.approx(axis.index("^0.0"), abs=3)
    assert "narrow band" in lines[-1]


def test_diagnose_json_is_the_library_result(cli, vectors):
    found = cli("diagnose", "docs.npy", "--block", 16, "--block", 48, "--json").json["diagnosis"]
    assert found["mean_length"] == pytest.approx(meanbit.diagnose(vectors).mean_length)
    assert [block["width"] for block in found["blocks"]] == [16, 48]


def test_eval_shows_codecs_projections_and_a_given_space(cli, vectors):
    projection = meanbit.Projection("pca", 16)
    meanbit.fit(vectors, scores="centred", codec=None, projection=projection).save("my.space")
    flags = ["--queries", "queries.npy", "--projection", "pca:32", "--space", "my.space"]
    trials = {
        each["label"]: each for each in cli("eval", "docs.npy", *flags, "--json").json["trials"]
    }
    recalls = {name: each["forecast"]["codes_alone"]["value"] for name, each in trials.items()}
    assert recalls["allocated"] > recalls["binary"]
    assert 0.1 < recalls["your Space"] < 0.9
    assert 0.1 < recalls["pca 32, floats"] < 0.9
    assert (trials["your Space"]["vector_bytes"], trials["rotated"]["vector_bytes"]) == (64, 8)


def test_judgements_are_matched_by_id_not_by_row(cli, vectors):
    def write(name, records):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))

    write("docs.jsonl", ({"id": f"d{n}", "vector": vectors[n].tolist()} for n in range(300)))
    write("asked.jsonl", ({"id": f"q{n}", "vector": vectors[n].tolist()} for n in range(90, 0, -3)))
    rows = "".join(f"q{n}\td{n}\t1\n" for n in range(3, 91, 3))
    Path("qrels.tsv").write_text(f"query-id\tcorpus-id\tscore\n{rows}")
    flags = ["--qrels", "qrels.tsv", "--queries"]
    ranking = cli("eval", "docs.jsonl", *flags, "asked.jsonl", "--json").json["ranking"]
    assert (ranking["queries"], ranking["rows"][0]["ndcg"]["value"]) == (30, 1)
    assert "nDCG@10 on 30 judged" in cli("plan", "docs.jsonl", *flags, "asked.jsonl").out
    assert "id column" in cli("eval", "docs.jsonl", *flags, "queries.npy", status=2).err
    assert "such as 'd" in cli("eval", "docs.npy", *flags, "asked.jsonl", status=2).err


def test_numeric_ids_that_match_row_numbers_by_chance_are_refused(cli, vectors):
    for query_step, document_step, cause in (7, 1, "id column"), (1, 100, "not in the collection"):
        rows = (f"{n * query_step} 0 {n * document_step + 5} 1\n" for n in range(90))
        Path("qrels").write_text("".join(rows))
        flags = ["--qrels", "qrels", "--queries", "queries.npy"]
        assert cause in cli("eval", "docs.npy", *flags, status=2).err


@pytest.mark.parametrize(("command", "charts"), [("diagnose", 2), ("eval", 4), ("plan", 4)])
def test_reports_are_self_contained_and_names_stay_text(cli, vectors, command, charts):
    name = "<img src=x onerror=alert(1)>{{7*7}}[bold]\x1b[2J.npy"
    np.save(name, vectors)
    shown = name.replace("\x1b", r"\x1b")
    assert shown in cli(command, name, "--report", "page.html").out
    page = Page("page.html")
    assert shown in page.text
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert len(page.pictures) == charts
    for source in page.pictures.values():
        assert b"<svg" in base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["diagnose", "missing.npy"], "no file"),
        (["diagnose", "nan.npy"], "7 has NaN"),
        (["diagnose", "docs.npy", "--report", "docs.npy"], "not an HTML"),
        (["diagnose", "docs.npy", "--report", "nowhere/page.html"], "does not exist"),
        (["diagnose", "docs.npy", "--block", "3"], "cover 3 columns"),
        (["eval", "docs.npy", "--queries", "narrow.npy"], "expected 64"),
        (["eval", "docs.npy", "--qrels", "docs.npy"], "--queries"),
        (["eval", "docs.npy", "--recall", "95"], "such as 0.95"),
        (["eval", "docs.npy", "--projection", "pca"], "such as pca:128"),
        (["eval", "docs.npy", "--scores", "raw"], "'centred'"),
        (["eval", "docs.npy", "-k", "0"], "k must"),
        (["migrate", "docs.npy", "--to", "out"], "--scores"),
        (["migrate", "docs.npy", "--scores", "original"], "--to"),
        (["drift", "docs.npy"], "no stored mean"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(cli, vectors, arguments, cause):
    np.save("narrow.npy", vectors[:, :9])
    vectors[7, 3] = np.nan
    np.save("nan.npy", vectors)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(*arguments, status=2)
    assert cause in outcome.err
    assert not outcome.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_errors_are_json_too(cli):
    found = cli("status", "missing.npy", "--json", status=2).json
    assert (found["ok"], found["status"]) == (False, 2)
    assert "missing.npy" in found["error"]


def test_secrets_reach_no_message(cli, monkeypatch):
    url = "qdrant:https://ada:p@ss/w0rd@db.invalid:6333/?api_key=abc123"
    monkeypatch.setenv("QDRANT_API_KEY", "key-from-the-environment")

    def fail(address, **_):
        raise RuntimeError(f"{address} refused key-from-the-environment")

    monkeypatch.setattr("meanbit.migrate.commands.diagnose.open_store", fail)
    for outcome in (cli("diagnose", url, "--json", status=3), cli("status", "x", url, status=2)):
        assert "db.invalid" in outcome.err
        assert not re.search("p@ss|w0rd|abc123|key-from", outcome.out + outcome.err)


def test_help_loads_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "meanbit.cli", "migrate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--scores original|centred" in done.stdout
    assert "typer" in loaded
    assert not loaded & {"faiss", "numba", "chromadb", "qdrant_client", "matplotlib"}


def test_an_ascii_terminal_gets_a_report(vectors, tmp_path):
    command = [sys.executable, "-m", "meanbit.cli", "diagnose", tmp_path / "docs.npy"]
    done = subprocess.run(command, capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"###" in done.stdout


def test_a_terminal_gets_progress_bars_and_json_stays_clean(vectors, tmp_path):
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "meanbit.cli", "diagnose", tmp_path / "docs.npy", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):
            while part := os.read(screen, 4096):
                drawn += part
        os.close(screen)
        assert json.load(process.stdout)["diagnosis"]["rows"] == 1200
    assert b"sampling" in drawn
    assert b"1200/1200" in drawn


def test_a_zero_vector_under_euclid_matters_only_to_centred_scores(cli, vectors):
    vectors[77] = 0
    index = faiss.IndexFlatL2(64)
    index.add(vectors[:200])
    faiss.write_index(index, "docs.faiss")
    cli("eval", "docs.faiss")
    assert "id 77 is a zero" in cli("eval", "docs.faiss", "--scores", "centred", status=2).err


def test_a_closed_pipe_is_not_a_failed_check(vectors, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "meanbit.cli", "diagnose", tmp_path / "docs.npy"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
