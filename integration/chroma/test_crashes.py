"""After a kill or a full disk, a folder has every write that returned, and each its own vector."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from contextlib import suppress
from unittest import mock

import pytest
from chromadb.errors import ChromaError

import meanbit
from integration.chroma import crashes
from integration.chroma.crashes import MOMENTS, Change, checked_contents
from integration.chroma.support import embedded
from integration.migration import faults
from integration.migration.harness import labels
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.api import RawCollection
from meanbit.adapters.chroma.layouts.compact.in_folder import files, keeper

SEEDS = range(int(os.environ.get("MEANBIT_FAULT_ROUNDS", "1")))


def reopened(folder):
    try:
        with wrap(embedded(folder)) as client:
            return checked_contents(client.get_collection("docs"))
    except meanbit.CheckFailed as error:
        assert "start the program again" in str(error)
    with wrap(embedded(folder)) as client:
        return checked_contents(client.get_collection("docs"))


@pytest.mark.parametrize("seed", SEEDS)
def test_kills_at_every_kind_of_moment(tmp_path, seed):
    faults.preload(set(labels().values()))
    context, held = multiprocessing.get_context("forkserver"), {}
    with wrap(embedded(tmp_path)) as client:
        crashes.create(client, stream=seed % 2 == 0)
    for number, moment in enumerate([*MOMENTS, "at any time"]):
        ours, theirs = context.Pipe(duplex=False)
        arguments = (tmp_path, 100 * seed + number, moment, theirs)
        child = context.Process(target=crashes.write_until_killed, args=arguments)
        child.start()
        theirs.close()
        under_way = None
        with ours, suppress(EOFError):
            while True:
                told = ours.recv()
                held, under_way = held if told else under_way.after(held), told
        child.join()
        assert child.exitcode == -signal.SIGKILL
        found = reopened(tmp_path)
        assert found == held or found == under_way.after(held), moment
        held = found
    assert len(held) > 60


@pytest.mark.parametrize("method", ["upsert", "update"])
def test_a_graph_that_chroma_was_saving_is_rebuilt(tmp_path, monkeypatch, method):
    first = Change("add", {str(n): f"{n} 0" for n in range(100)})
    second = Change(method, {str(n): f"{n} 1" for n in range(90, 110)})
    with wrap(embedded(tmp_path)) as client:
        first.send(client, docs := crashes.create(client))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(files.VectorFiles, "conclude", mock.Mock(side_effect=KeyboardInterrupt))
            second.send(client, docs)
    (saved,) = tmp_path.glob("*/index_metadata.pickle")
    os.truncate(saved, 100)
    assert reopened(tmp_path) == reopened(tmp_path) == second.after(first.documents)


@pytest.mark.parametrize("landed", [False, True])
def test_a_write_that_fails_is_there_whole_or_not_at_all(plain, monkeypatch, landed):
    client, send = wrap(plain), RawCollection.send
    first, second = (Change("upsert", {str(n): f"{n} {v}" for n in range(v, 9)}) for v in (3, 0))
    first.send(client, docs := crashes.create(client))

    async def failing(raw, method, **columns):
        monkeypatch.undo()
        if landed:
            await send(raw, method, **columns)
        raise TimeoutError

    monkeypatch.setattr(RawCollection, "send", failing)
    with pytest.raises(TimeoutError):
        second.send(client, docs)
    assert checked_contents(docs) == (second if landed else first).documents


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("foreseen", [True, False], ids=["foreseen", "sudden"])
def test_a_really_full_disk(small_disk, monkeypatch, seed, foreseen):
    monkeypatch.setattr(files, "LEAST_LOG_BYTES", 30_000)
    monkeypatch.setattr(keeper, "SPARE_BYTES", 400_000 if foreseen else -(10**9))
    folder, ballast, draw, held = small_disk / "db", small_disk / "ballast", random.Random(seed), {}
    client, failures = wrap(embedded(folder)), []
    docs = crashes.create(client)
    for round_ in range(2 if foreseen else 8):
        room = 4096 * draw.randrange(0, 60 if round_ % 3 else 2) + 450_000 * foreseen
        ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        failure = None
        try:
            for _ in range(40):
                (change := Change.drawn(draw)).send(client, docs)
                held = change.after(held)
        except (OSError, ChromaError) as error:
            failures.append(failure := error)
        if not isinstance(failure, ChromaError):
            assert checked_contents(docs) == held
            ballast.unlink()
        else:
            if change.method != "unwrapped delete":
                with pytest.raises(meanbit.CheckFailed, match="open it again"):
                    docs.delete(["0"])
            client.close()
            ballast.unlink()
            found = reopened(folder)
            assert found in (held, change.after(held))
            held, docs = found, (client := wrap(embedded(folder))).get_collection("docs")
        (last := Change("upsert", {"999": f"999 {round_}"})).send(client, docs)
        held = last.after(held)
        assert checked_contents(docs) == held
    client.close()
    assert reopened(folder) == held
    assert failures and (not foreseen or all(isinstance(each, OSError) for each in failures))
