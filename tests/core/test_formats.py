"""Stored Spaces and indexes: they come back whole, or are refused."""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import meanbit
from meanbit.core import storage
from meanbit.core.codecs import CODECS
from meanbit.core.index.folder import MANIFEST

STORES = Path(__file__).with_name("stores")


@pytest.fixture
def saved(cone, tmp_path):
    index = meanbit.Index(meanbit.fit(cone(300, 24), scores="original"))
    index.add(cone(300, 24), np.arange(300)[::-1] * 3)
    index.save(tmp_path / "index", b"note")
    return index, tmp_path / "index"


def test_a_new_process_gets_the_same_codes_and_hits(cone, tmp_path, saved):
    rows, (index, folder) = cone(300, 24, 1), saved
    np.save(tmp_path / "rows.npy", rows)
    spaces = [meanbit.fit(rows, scores="original", codec=codec, queries=rows) for codec in CODECS]
    for space in spaces:
        space.save(tmp_path / space.codec)
    program = f"""
import meanbit, numpy as np
rows = np.load("rows.npy")
spaces = [meanbit.load(codec) for codec in {CODECS}]
np.savez("out.npz", codes=np.hstack([s.encode(rows) for s in spaces]),
         prints=[s.fingerprint for s in spaces], hits=meanbit.Index.load("index").search(rows))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    out = np.load(tmp_path / "out.npz")
    np.testing.assert_array_equal(out["codes"], np.hstack([s.encode(rows) for s in spaces]))
    np.testing.assert_array_equal(out["hits"], index.search(rows))
    assert out["prints"].tolist() == [space.fingerprint for space in spaces]
    assert len(set(out["prints"])) == 4
    assert meanbit.Index.load(folder).attachment == b"note"


@pytest.mark.parametrize("store", sorted(path.name for path in STORES.glob("v*-*")))
def test_stores_of_every_released_version_open_and_give_the_same_hits(store):
    expected = np.load(STORES / store / "expected.npz")
    index, space = meanbit.Index.load(STORES / store), meanbit.load(STORES / store / "space")
    assert space == index.space
    assert space.fingerprint == str(expected["fingerprint"])
    scores, ids = index.search(expected["queries"], 3)
    np.testing.assert_array_equal(ids, expected["ids"])
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-5)
    assert (space.encode(expected["queries"]) == expected["codes"]).mean() > 0.98


def test_a_space_of_version_2_keeps_its_guards():
    space = meanbit.load(STORES / "v2-rotated" / "space")
    assert space.shortlist_share and space.transform.shell and space.transform.gauges is not None


def test_any_changed_or_missing_byte_of_a_space_is_noticed(cone):
    space = meanbit.fit(cone(60, 16), scores="centred")
    content, random = space.to_bytes(), np.random.default_rng(0)
    for place in [*range(0, 900, 3), *random.integers(len(content), size=300)]:
        changed = bytearray(content)
        changed[place] ^= 1 << random.integers(8)
        for damaged in (changed, content[:place]):
            with pytest.raises(meanbit.SpaceError):
                meanbit.Space.from_bytes(damaged)


def test_other_versions_kinds_and_paths_are_named(tmp_path, saved):
    with pytest.raises(meanbit.SpaceError, match=r"version 3.*Upgrade"):
        meanbit.Space.from_bytes(storage.pack("Space", 3, {}, {}))
    with pytest.raises(meanbit.SpaceError, match="'Index', not a Space"):
        meanbit.load(saved[1] / MANIFEST)
    for read in (meanbit.load, meanbit.Index.load):
        with pytest.raises(meanbit.SpaceError, match="Check the path"):
            read(tmp_path / "nothing")


def forged(kind, content, random):
    """One wrong setting, shape or value, under a valid checksum."""
    settings, arrays = storage.unpack(kind, 2, content)
    arrays = {name: array.copy() for name, array in arrays.items()}
    name = random.choice(
        sorted(name for name in arrays.keys() - {"space", "attachment"} if arrays[name].size)
    )
    array, how = arrays[name], random.integers(6)
    if how == 0:
        values = [None, -1, 0, 10**12, 1e400, "x", [], {}, [{}], {"dim": 3}, "allocated", "dot"]
        inner = [value for value in settings.values() if isinstance(value, dict) and value]
        target = [settings, *inner][random.integers(len(inner) + 1)]
        target[random.choice(sorted(target))] = values[random.integers(len(values))]
    elif how == 1:
        del arrays[name]
    elif how == 2:
        arrays[name] = [array[:-1], array[..., :-1], array[:0], np.repeat(array, 2, 0)][
            random.integers(4)
        ]
    elif how == 3:
        arrays[name] = array.astype("f8")
    else:
        limits = (np.finfo if array.dtype.kind == "f" else np.iinfo)(array.dtype)
        values = [limits.min, limits.max, 0, 100]
        array.flat[random.integers(array.size, size=random.choice([1, 30]))] = values[
            random.integers(4)
        ]
    return storage.pack(kind, 1, settings, arrays)


def exercise(index, rows):
    index.add(rows)
    index.remove([0, 1])
    ids = index.search(rows[:9], 5, candidates=8, probed_share=0.2)[1]
    assert set(ids.ravel()) <= {*index.ids, -1}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("codec", ["rotated", "allocated"])
def test_a_forged_space_is_refused_or_harmless(cone, codec):
    rows, random, refused = cone(300, 24), np.random.default_rng(0), 0
    content = meanbit.fit(rows, scores="original", codec=codec, code_bytes=None).to_bytes()
    for _ in range(250):
        try:
            space = meanbit.Space.from_bytes(forged("Space", content, random))
        except meanbit.SpaceError:
            refused += 1
        else:
            exercise(meanbit.Index(space), rows)
    assert 100 < refused < 250


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_forged_index_is_refused_or_harmless(cone, tmp_path):
    rows, random, refused = cone(9000, 8), np.random.default_rng(0), 0
    index = meanbit.Index(meanbit.fit(rows[:100], scores="original"), copies=2)
    index.add(rows, np.arange(9000)[::-1])
    index.add(-rows[:2])
    index.tune(0.8, rows[:60])
    index.upsert(rows[:3], range(3))
    index.save(tmp_path)
    content = (tmp_path / MANIFEST).read_bytes()
    for _ in range(200):
        (tmp_path / MANIFEST).write_bytes(forged("Index", content, random))
        try:
            loaded = meanbit.Index.load(tmp_path)
        except meanbit.SpaceError:
            refused += 1
        else:
            with contextlib.suppress(meanbit.InputError):  # No ids may be left, or no doubling.
                exercise(loaded, rows[:300])
    assert 100 < refused < 200


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_missing_or_short_vector_file_is_refused(saved, damage):
    damage(next(saved[1].glob("vectors-*")))
    with pytest.raises(meanbit.SpaceError, match="damaged"):
        meanbit.Index.load(saved[1])


@pytest.mark.parametrize("removes", [False, True])
def test_a_save_that_fails_at_any_step_leaves_the_old_index_or_the_new(
    cone, saved, monkeypatch, removes
):
    index, folder = saved
    rows, sync = cone(40, 24, 1), os.fsync
    for failing in range(4):
        old = sorted(meanbit.Index.load(folder).ids)
        index.add(rows)
        index.remove(index.ids[:removes])
        calls = iter(range(10))

        def fail_once(handle, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            sync(handle)

        with monkeypatch.context() as broken, contextlib.suppress(OSError):
            broken.setattr(os, "fsync", fail_once)
            index.save(folder)
        loaded = meanbit.Index.load(folder)
        assert sorted(loaded.ids) in (old, sorted(index.ids))
        shared = np.intersect1d(loaded.ids, index.ids)
        np.testing.assert_array_equal(loaded.reconstruct(shared), index.reconstruct(shared))
    index.save(folder)
    assert len(list(folder.glob("*vectors-*"))) == 1


def test_a_save_never_undoes_one_that_it_has_not_seen(cone, saved, tmp_path):
    first, folder = saved
    second = meanbit.Index.load(folder)
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    ids = first.add(cone(10, 24, 1))
    first.save(folder)
    second.add(cone(10, 24, 2))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(meanbit.InputError, match="changed since"):
        second.save(tmp_path / "link")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    assert (folder / "notes.txt").exists()
    np.testing.assert_array_equal(meanbit.Index.load(folder).reconstruct(ids), cone(10, 24, 1))
    second.save(tmp_path / "other")

    meanbit.Index(first.space).save(folder)  # A rebuild has read nothing, and so replaces.
    with pytest.raises(meanbit.InputError, match="changed since"):
        first.save(folder)


def test_a_saved_tuning_is_no_conflict_but_an_attachment_is(cone, saved):
    writer, folder = saved
    writer.tune(0.9)
    writer.save(folder)
    tuner = meanbit.Index.load(folder)
    tuner.tune(0.99)
    tuner.save(folder)
    writer.add(cone(400, 24, 1))  # It has doubled, and so tunes itself for the old target.
    writer.save(folder)
    loaded = meanbit.Index.load(folder)
    assert (len(loaded), loaded.tuning.target) == (700, 0.99)
    loaded.save(folder, b"another note")
    with pytest.raises(meanbit.InputError, match="changed since"):
        writer.save(folder)


def test_savers_that_race_and_retry_lose_nothing(cone, saved):
    def add(row):
        while True:
            index = meanbit.Index.load(saved[1])
            index.add(rows[row], [1000 + row])
            with contextlib.suppress(meanbit.InputError):
                return index.save(saved[1])

    rows = cone(12, 24, 1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    np.testing.assert_array_equal(meanbit.Index.load(saved[1]).reconstruct(range(1000, 1012)), rows)


def test_an_open_index_outlives_a_restore_and_does_not_undo_it(cone, saved, tmp_path):
    index, folder = saved
    backup = shutil.copytree(folder, tmp_path / "backup")
    ids = index.add(cone(10, 24, 1))
    index.save(folder)
    shutil.rmtree(folder.rename(tmp_path / "old"))
    backup.rename(folder)
    np.testing.assert_array_equal(index.reconstruct(ids), cone(10, 24, 1))
    with pytest.raises(meanbit.InputError, match="changed since"):
        index.save(folder)
    assert len(meanbit.Index.load(folder)) == 300


def test_a_save_leaves_a_hard_linked_backup_alone(cone, saved, tmp_path):
    index, folder = saved
    backup = shutil.copytree(folder, tmp_path / "backup", copy_function=os.link)
    before = {path: path.read_bytes() for path in backup.iterdir()}
    index.add(cone(10, 24, 1))
    index.save(folder)
    assert before == {path: path.read_bytes() for path in backup.iterdir()}


def test_a_save_keeps_permissions_and_links_and_knows_the_home_folder(cone, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    old, new = (meanbit.fit(cone(50, 8, seed), scores="original") for seed in (0, 1))
    old.save("~/space")
    (tmp_path / "space").chmod(0o600)
    (tmp_path / "link").symlink_to("space")
    new.save(tmp_path / "link")
    assert meanbit.load("~/space") == new
    assert (tmp_path / "space").stat().st_mode & 0o777 == 0o600
    meanbit.Index(new).save("~/index")
    assert (tmp_path / "index").is_dir() and meanbit.Index.load("~/index").space == new
    with pytest.raises(FileNotFoundError, match=r"Create this folder first: '.*absent'"):
        new.save(tmp_path / "absent" / "space")


def test_a_removed_vector_leaves_the_disk_at_the_next_save(saved):
    index, folder = saved
    gone = index.reconstruct([30]).tobytes()
    assert gone in next(folder.glob("vectors-*")).read_bytes()
    index.remove([30])
    index.save(folder)
    assert all(gone not in path.read_bytes() for path in folder.iterdir())
