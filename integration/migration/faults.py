"""Seeded rounds of migrate, verify, cut over and roll back, under faults and a live writer.

Every attempt at a step runs in a process of its own. Around each call on the store contract the
writer may insert, update or delete, and the call may time out before or after it takes effect.
An attempt may meet a full disk, or be killed a random moment after some call begins.
"""

import errno
import json
import multiprocessing
import os
import random
import signal
import threading
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path

import numpy as np

import meanbit.migrate as steps
from integration.migration.harness import Record, open_harness
from meanbit.adapters.blocking import run_blocking
from meanbit.adapters.contract import Collection, Part, Store
from meanbit.core.arrays.exact import unit
from meanbit.core.errors import CheckFailed
from meanbit.migrate.runtime import pace
from meanbit.migrate.state import notebook

ROWS, DIM = 300, 32
# A round is kept small, since its cost is in starting processes and opening stores.
ROUND_ROWS, BATCH = 100, 25
READS = ("scan", "list_ids", "read", "count", "describe", "search", "open", "exists")
WRITES = (
    *("write", "delete", "flush", "adopt"),
    *("create", "extend", "switch", "switch_back", "restore_point"),
)
FAULTY_ATTEMPTS = 2


def record(number, version, payloads=True):
    noise = np.random.default_rng([number, version]).standard_normal((1, DIM))
    vector = unit(0.3 + unit(noise / np.sqrt(4 + np.arange(DIM))))[0].astype(np.float32)
    return Record(vector, {"n": number, "tag": f"v{version}"} if payloads else None)


def mismatches(found, expected):
    """The ids at which two dicts of records differ."""
    return sorted(
        (
            key
            for key in found.keys() | expected.keys()
            if key not in found
            or key not in expected
            or found[key].payload != expected[key].payload
            or not np.allclose(found[key].vector, expected[key].vector, atol=1e-5)
        ),
        key=str,
    )


def run_step(harness, step, **extra):
    where = {"to": harness.to} if harness.to else {}
    if step == "migrate":
        where |= {"scores": harness.scores, "in_place": not harness.to}
    return getattr(steps, step)(harness.store, harness.collection, **where, **extra)


class Writer:
    """An application's writes. Each is logged before it is sent, so a kill loses no knowledge."""

    def __init__(self, harness, stage, side, seed):
        self.harness, self.stage, self.side = harness, stage, side
        self.random, self.path = random.Random(seed), harness.folder / "writes.jsonl"
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        self.log = [entry for entry in map(json.loads, lines) if entry]
        if lines and json.loads(lines[-1]):
            self._send(self.log[-1])  # It was never acknowledged, so the application repeats it.

    def expected(self):
        versions = dict.fromkeys(range(ROUND_ROWS), 0) | {
            e["number"]: e["version"] for e in self.log
        }
        return {
            self.harness.make_id(number): record(number, version, self.harness.payloads)
            for number, version in versions.items()
            if version is not None
        }

    def write(self):
        # Some writes come through a handle that was opened before the switch.
        side = (self.random.random() < 0.6 and self.harness.serving()) or self.side
        number = self.random.randrange(ROUND_ROWS + 20)
        # One id written on both sides of a switch is a conflict, which has tests of its own.
        if any(
            (e["number"], e["stage"]) == (number, self.stage) and e["side"] != side
            for e in self.log
        ):
            return
        version = None if self.random.random() < 0.3 else len(self.log) + 1
        self.log.append({"number": number, "version": version, "side": side, "stage": self.stage})
        self._note(self.log[-1])
        self._send(self.log[-1])

    def _send(self, entry):
        harness, number = self.harness, entry["number"]
        if entry["version"] is None:
            harness.delete(entry["side"], harness.make_id(number))
        else:
            new = record(number, entry["version"], harness.payloads)
            harness.upsert(entry["side"], harness.make_id(number), new)
        self._note(None)

    def _note(self, entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")


@dataclass(frozen=True)
class Faults:
    seed: int = 0
    writes: float = 0.0
    time_outs: float = 0.0
    kill_at: int | None = None
    full_at: int | None = None
    aim: tuple = ()
    """If given, `kill_at` and `full_at` count calls from the first of these methods."""


class Injector:
    """Wraps every adapter's contract methods, in a process that is about to be thrown away."""

    def __init__(self, faults, writer):
        self.faults, self.writer = faults, writer
        self.random, self.calls, self.tally = random.Random(faults.seed), 0, Counter()
        self.inside, self.mutex = threading.local(), threading.Lock()
        classes = [Store, Collection, Part]
        for kind in classes:
            classes += [child for child in kind.__subclasses__() if child not in classes]
            for name in (*READS, *WRITES):
                if callable(vars(kind).get(name)):
                    setattr(kind, name, self._wrap(name, vars(kind)[name]))
        notebook.run_blocking = self._on_notes

    def _on_notes(self, call):
        with closing(call):
            return self._wrap(call.__name__, run_blocking)(call)

    def _wrap(self, name, method):
        @wraps(method)
        def faulty(*args, **keywords):
            if getattr(self.inside, "call", False):
                return method(*args, **keywords)
            self.inside.call = True
            try:
                self._before(name)
                result = method(*args, **keywords)
                self._disturb("time-outs after")
                return result
            finally:
                self.inside.call = False

        return faulty

    def _before(self, name):
        faults = self.faults
        self.calls += bool(self.calls or not faults.aim or name in faults.aim)
        self._disturb("time-outs before")
        if self.calls == faults.kill_at:
            delay = self.random.expovariate(300)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if name in WRITES and faults.full_at is not None and self.calls >= faults.full_at:
            self.tally["full disks"] = 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _disturb(self, kind):
        with self.mutex:
            if self.random.random() < self.faults.writes:
                self.writer.write()
            if self.random.random() < self.faults.time_outs:
                self.tally[kind] += 1
                raise TimeoutError(kind)


def _run_quickly(harness, step):
    queries = [record(ROWS + number, 0).vector for number in range(8)]
    return run_step(harness, step, **({} if step == "rollback" else {"queries": queries}))


def _attempt(harness, step, side, faults):
    pace.FIRST_WAIT = 0.0001
    pace.BATCH_VALUES = pace.FILE_BATCH_VALUES = BATCH * DIM
    writer = Writer(harness, step, side, faults.seed)
    steps.status(harness.store, harness.collection, to=harness.to)  # Imports the adapter.
    injector = Injector(faults, writer)
    try:
        report = _run_quickly(harness, step)
    except steps.Refused:
        return "refused", injector.tally
    except CheckFailed as error:
        if "disk is full" not in str(error):
            raise
        return "full", injector.tally
    if step in ("cutover", "rollback"):
        assert report.ok, report
        injector.tally["late writes recovered"] += report.recovered.total
    return "done", injector.tally


def _fill(harness):
    harness.fill(Writer(harness, "", "source", 0).expected())


def _finish(harness, step):
    """Run the step in peace. Then every acknowledged write must be there, and `verify` agree."""
    writer = Writer(harness, f"after {step}", "target" if step == "cutover" else "source", 0)
    report, tally = _run_quickly(harness, step), Counter()
    if step != "migrate":
        assert report.ok, report
        tally["late writes recovered"] = report.recovered.total
    for side in {writer.side, "target" if step == "migrate" else writer.side}:
        wrong = mismatches(harness.contents(side), writer.expected())
        assert not wrong, f"the {side} lost or spoilt the writes to {wrong}"
    assert not harness.to or harness.serving() in (None, writer.side)
    if harness.to or step != "rollback":
        checked = _run_quickly(harness, "verify")
        assert checked.ok, checked.differences
    if step == "rollback":
        return tally + Counter(writes=len(writer.log))
    writer.random.seed(len(writer.log))
    for _ in range(4):
        writer.write()
    return tally


def _child(pipe, place, function, args):
    try:
        with closing(open_harness(*place)) as harness:
            outcome = True, function(harness, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send(outcome)


class Round:
    def __init__(self, module, label, folder: Path, seed):
        self.place, self.seed = (module, label, folder), seed
        self.random, self.tally = random.Random(seed), Counter()
        self.context = multiprocessing.get_context("forkserver")

    def run(self):
        """Raises AssertionError if anything is lost. Returns what happened, as counts."""
        self._apart(_fill)
        self._step("migrate", "source", calls=70)
        self._step("verify", "source", calls=30)
        self._step("cutover", "source", calls=110, aim=("switch",))
        self._step("rollback", "target", calls=70, aim=("switch_back", "restore_point"))
        return self.tally

    def _step(self, step, side, calls, aim=()):
        """Faulty attempts, then one with only the writer and time-outs, then one in peace."""
        draw, reads_only = self.random, step == "verify"
        for attempt in range(1 if reads_only else FAULTY_ATTEMPTS + 1):
            # A busy writer gets a cut-over refused, and a quiet one slips writes past it.
            rate = 0 if reads_only else draw.choice([0.1, 0.005] if aim else [0.1])
            faults = Faults(draw.randrange(2**32), rate, 0.03)
            if attempt < FAULTY_ATTEMPTS:
                aimed = aim if draw.random() < 0.5 else ()
                at = draw.randint(1, 3) if aimed else draw.randint(1, calls)
                fault = "kill_at" if reads_only or draw.random() < 0.75 else "full_at"
                faults = replace(faults, aim=aimed, **{fault: at})
            self._try(step, side, faults)
        if not reads_only:
            self.tally.update(self._apart(_finish, step))

    def _try(self, step, side, faults):
        ending, tally = self._apart(_attempt, step, side, faults) or ("killed", {})
        assert ending != "killed" or faults.kill_at, "the process died by itself"
        self.tally.update(tally)
        self.tally["kills"] += ending == "killed"
        self.tally["refusals"] += ending == "refused"

    def _apart(self, function, *args):
        ours, theirs = self.context.Pipe(duplex=False)
        child = self.context.Process(target=_child, args=(theirs, self.place, function, args))
        child.start()
        theirs.close()
        with ours:
            try:
                ok, result = ours.recv()
            except EOFError:
                ok, result = function is _attempt, None
        child.join()
        assert ok, f"seed {self.seed}, {function.__name__}{args}:\n{result}"
        return result


def preload(modules):
    """Import once, in the process that every attempt is forked from."""
    names = [__name__, *modules, "integration.migration.warm"]
    multiprocessing.get_context("forkserver").set_forkserver_preload(names)
