"""Notes, saved state and the lock."""

import json
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import Batch
from meanbit.adapters.keyvalue import FolderKeyValue
from meanbit.adapters.registry import open_store
from meanbit.core.errors import CheckFailed, InputError
from meanbit.migrate.records.baseline import Baseline
from meanbit.migrate.runtime.pace import Pace
from meanbit.migrate.state import lock
from meanbit.migrate.state.notebook import Notebook
from meanbit.migrate.state.saved import load_state
from tests.migrate.test_comparing import ROUNDING


@pytest.fixture
def notes(tmp_path, monkeypatch):
    store = open_store(np.ones((1, 2)))
    monkeypatch.setattr(FolderKeyValue, "max_text", 7)
    return Notebook(store, str(tmp_path / "target"), Pace(store))


def write(notes, texts):
    run_blocking(notes.store.notes.of(notes.to).write(texts))


def test_a_long_text_is_replaced_whole_or_not_at_all(notes):
    first = ["", "a" * 500, "b", "c" * 6]
    notes.put_lines("text", first)

    def cut_short():
        yield "x" * 1000
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        notes.put_lines("text", cut_short())
    assert list(notes.lines("text")) == first
    notes.put_lines("text", ["short"])
    assert list(notes.lines("text")) == ["short"]
    assert not notes.has("text-a0")


@pytest.mark.parametrize(
    "damage",
    [{"text-a1": "changed"}, {"text": "[]"}, {"text": '{"slot":"a","parts":9999,"sha256":""}'}],
)
def test_a_damaged_text_is_refused(notes, damage):
    notes.put_lines("text", ["a" * 50])
    write(notes, damage)
    with pytest.raises(InputError, match="damaged"):
        list(notes.lines("text"))


@pytest.mark.parametrize(
    ("text", "match"),
    [("{", "damaged"), ("[" * 100_000, "damaged"), ('{"version":1}', "damaged"), ("{}", "version")],
    ids=["cut", "deep", "bare", "unversioned"],
)
def test_damaged_state_is_refused(notes, text, match):
    write(notes, {"state": text})
    with pytest.raises(InputError, match=match):
        load_state(notes, in_place=False)


def test_of_racing_runs_one_gets_the_lock(notes):
    start, tried, won = threading.Barrier(6), threading.Barrier(6), []

    def race():
        start.wait()
        try:
            with lock.Lock(notes):
                won.append(True)
                tried.wait()
        except CheckFailed:
            tried.wait()

    threads = [threading.Thread(target=race) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert won == [True] and not lock.is_held(notes)


def test_another_machine_holds_the_lock_until_its_lease_ends(notes):
    def lease(seconds):
        note = {"token": "0" * 32, "until": time.time() + seconds}
        write(notes, {"lock-1": json.dumps(note)})

    lease(60)
    with pytest.raises(CheckFailed, match="another run is working"), lock.Lock(notes):
        pass
    lease(-1)
    with lock.Lock(notes):
        assert lock.is_held(notes)


def test_a_run_that_lost_the_lock_stops(notes, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0)
    with lock.Lock(notes) as held:
        held.keep()
        notes.put("lock-2", {"token": "0" * 32, "until": time.time() + 60})
        with pytest.raises(CheckFailed, match="took over"):
            held.keep()
    assert lock.is_held(notes)


def test_notes_of_format_1_still_open(notes):
    stored = json.loads(Path(__file__).with_name("notes-v1.json").read_text())
    write(notes, stored)
    state = load_state(notes, in_place=False)
    assert (state.phase, state.move.to, state.layout.codec) == ("cut over", "docs-v2", "allocated")
    vectors = np.sin(np.arange(48, dtype=np.float32)).reshape(3, 16)
    vectors[1, 0] += 0.01
    now = Batch([1, "1", 2**64 - 1], vectors, extras=[{"payload": {"é": n}} for n in range(3)])
    with closing(Baseline(notes).load()) as baseline:
        assert baseline.changed("source", now.ids, now, ROUNDING) == ["1"]
        assert [*baseline.intended_ids("target")] == [[1]]
        baseline.record("source", ["1"], now)
        baseline.save()
    with closing(Baseline(notes).load()) as baseline:
        assert baseline.changed("source", now.ids, now, ROUNDING) == []
        assert baseline.changed("target", now.ids, now, ROUNDING) == ["1"]
