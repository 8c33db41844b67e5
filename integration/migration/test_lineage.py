"""Several migrations of one collection: no step leaves the live writes behind."""

import os
import re
import shlex
import shutil
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import faiss
import numpy as np
import pytest
import qdrant_edge as qe
from qdrant_client import QdrantClient, models

from integration.chroma.support import checksums, embedded
from meanbit import migrate as steps
from meanbit.adapters import chroma, qdrant, signposts
from meanbit.adapters.faiss import read_index, write_index
from meanbit.adapters.faiss.migration import store as file_store
from meanbit.cli import main
from meanbit.core.arrays.exact import unit
from meanbit.core.errors import CheckFailed, InputError

DIM, ROWS = 16, 40


def vectors(ids):
    rows = [0.5 + np.random.default_rng(each).normal(size=DIM) for each in ids]
    return unit(np.array(rows, np.float32))


class App:
    """An application, which reaches a collection by the name that it was made under."""

    def at(self, name):
        return (name,)

    def to(self, name):
        return name

    def migrate(self, source, target):
        return steps.migrate(*self.at(source), scores="centred", to=self.to(target))

    def cutover(self, source, target, **flags):
        return steps.cutover(*self.at(source), to=self.to(target), **flags)

    def rollback(self, source, target, **flags):
        return steps.rollback(*self.at(source), to=self.to(target), **flags)

    def move(self, *names):
        for source, target in pairwise(names):
            self.migrate(source, target)
            assert self.cutover(source, target).ok

    def added(self, name):
        return sorted(each for each in map(int, self.ids(name)) if each >= ROWS)


class Faiss(App):
    def make(self):
        index = faiss.index_factory(DIM, "IDMap2,Flat", faiss.METRIC_INNER_PRODUCT)
        index.add_with_ids(vectors(range(ROWS)), np.arange(ROWS))
        faiss.write_index(index, "docs")

    def is_plain(self, name):
        return name == "docs" or name.endswith(".faiss")

    def add(self, name, key):
        index = (faiss.read_index if self.is_plain(name) else read_index)(name)
        index.add_with_ids(vectors([key]), np.array([key]))
        (faiss.write_index if self.is_plain(name) else write_index)(index, name)

    def ids(self, name):
        if not self.is_plain(name):
            return read_index(name).ids
        index = faiss.read_index(name)
        return faiss.vector_to_array(index.id_map)


class Edge(App):
    def at(self, name):
        return (f"edge:{name}",)

    def to(self, name):
        return f"edge:{name}"

    def open(self, name):
        return closing(qdrant.wrap(qe.EdgeShard.load(name), name))

    def make(self):
        os.mkdir("docs")
        params = qe.EdgeVectorParams(size=DIM, distance=qe.Distance.Cosine)
        qe.EdgeShard.create("docs", qe.EdgeConfig(vectors=params)).close()
        self.add("docs", *range(ROWS))

    def add(self, name, *keys):
        points = list(map(qe.Point, keys, vectors(keys).tolist()))
        with self.open(name) as shard:
            shard.update(qdrant.UpdateOperation.upsert_points(points))
            shard.flush()

    def ids(self, name):
        with self.open(name) as shard:
            return [point.id for point in shard.scroll(qe.ScrollRequest(limit=999))[0]]


class Qdrant(App):
    def at(self, name):
        return "qdrant:db", name

    def open(self, _=None):
        return closing(qdrant.wrap(QdrantClient(path="db")))

    def make(self):
        with self.open() as client:
            client.create_collection("docs", models.VectorParams(size=DIM, distance="Cosine"))
        self.add("docs", *range(ROWS))

    def add(self, name, *keys):
        with self.open() as client:
            client.upsert(name, models.Batch(ids=list(keys), vectors=vectors(keys).tolist()))

    def ids(self, name):
        with self.open() as client:
            return [point.id for point in client.scroll(name, limit=999)[0]]


class ChromaFolders(App):
    def at(self, name):
        return f"chroma:{name}", "docs"

    def to(self, name):
        return f"chroma:{name}"

    @contextmanager
    def open(self, name):
        with chroma.wrap(embedded(Path(name).resolve())) as client:
            yield client.get_or_create_collection("docs", embedding_function=None)

    def make(self):
        self.add("docs", *range(ROWS))

    def add(self, name, *keys):
        with self.open(name) as docs:
            docs.add(list(map(str, keys)), vectors(keys))

    def ids(self, name):
        with self.open(name) as docs:
            return docs.get()["ids"]


def on(*kinds):
    return pytest.mark.parametrize("app", kinds, indirect=True)


@pytest.fixture
def app(request, tmp_path, monkeypatch):
    (tmp_path / "work" / "out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    made = request.param()
    made.make()
    return made


def follow(refusal):
    """Run the command that a message ends with."""
    with pytest.raises(SystemExit) as ending:
        main(shlex.split(re.search("meanbit (rollback .*)$", str(refusal))[1]))
    assert not ending.value.code


@on(Faiss, Qdrant)
@pytest.mark.parametrize("unused_first", [True, False])
def test_rollback_passes_over_a_copy_that_was_never_cut_over(app, unused_first):
    if unused_first:
        app.migrate("docs", "unused")
    app.move("docs", "real")
    if unused_first:
        assert steps.status(*app.at("docs")).phase == "cut over"
    else:
        assert "cannot be cut over yet" in app.migrate("docs", "unused").notices[0]
    assert "still cut over to" in app.rollback("docs", "unused").notices[-1]
    for key in (100, 101):
        app.add("real", key)
        report = steps.rollback(*app.at("docs"))
        assert report.phase == "rolled back" and (report.caught_up + report.recovered).inserted == 1


@on(Faiss)
def test_rollback_asks_which_when_a_refit_is_waiting(app):
    app.move("docs", "one")
    app.migrate("one", "two")
    with pytest.raises(InputError, match=r"Choose one with --to: .*one, .*two"):
        steps.rollback("one")


@on(Faiss)
def test_a_chain_is_rolled_back_through_its_restored_copies(app):
    app.move("docs", "one", "two")
    app.add("two", 100)
    app.rollback("one", "two")
    app.add("two.restored", 101)
    app.add("docs", 102)
    assert app.cutover("docs", "one").ok and app.added("two.restored") == [100, 101, 102]
    app.migrate("two.restored", "three")
    assert app.rollback("docs", "one").ok and app.added("one.restored.faiss") == [100, 101, 102]
    with pytest.raises(CheckFailed, match=r"later writes are in .*one\.restored\.faiss"):
        app.cutover("two.restored", "three")


@on(Faiss, Edge, Qdrant, ChromaFolders)
def test_the_refit_of_a_rolled_back_target_is_not_cut_over(app):
    app.move("docs", "one")
    app.migrate("one", "two")
    app.rollback("docs", "one")
    for _ in range(2):
        with pytest.raises(CheckFailed, match="was rolled back"):
            app.cutover("one", "two")
        app.migrate("docs", "one")
    app.add("docs", 100)
    assert app.cutover("docs", "one").ok and app.cutover("one", "two").ok
    assert app.added("two") == [100]


@on(Edge)
@pytest.mark.parametrize(("target", "changes"), [("one", None), ("out/one", "discard")])
def test_a_rolled_back_target_can_be_refitted_once_its_source_is_gone(app, target, changes):
    app.move("docs", target)
    app.rollback("docs", target)
    app.migrate(target, "two")
    with pytest.raises(
        CheckFailed, match="--changes discard" if changes else "new target instead$"
    ):
        app.cutover(target, "two")
    shutil.rmtree("docs")
    assert app.cutover(target, "two", changes=changes).ok


@on(ChromaFolders)
def test_a_stale_refit_does_not_take_the_live_collections_name(app):
    docs = app.at("docs")
    steps.migrate(*docs, scores="centred", to="one")
    steps.cutover(*docs)
    steps.migrate(*docs, scores="centred", to="two")
    steps.rollback(*docs, to="one")
    app.add("docs", 100)
    with pytest.raises(CheckFailed, match="was rolled back"):
        steps.cutover(*docs)
    assert app.added("docs") == [100]


@on(Faiss, Edge, ChromaFolders)
def test_targets_in_other_folders_are_found_from_the_source(app):
    app.move("docs", "out/one")
    assert steps.status(*app.at("docs")).phase == "cut over"
    app.migrate("docs", "rival")
    with pytest.raises(CheckFailed, match="already been cut over"):
        app.cutover("docs", "rival")
    app.move("out/one", "far/two")
    app.add("far/two", 100)
    app.add("docs", 101)
    assert app.cutover("docs", "out/one").recovered.inserted == 1
    assert app.added("far/two") == [100, 101]
    with pytest.raises(CheckFailed, match="has itself been cut over") as refusal:
        app.rollback("docs", "out/one")
    follow(refusal.value)
    assert steps.rollback(*app.at("docs")).phase == "rolled back"
    assert app.added("out/one.restored.faiss" if type(app) is Faiss else "docs") == [100, 101]


@on(Faiss, ChromaFolders)
def test_a_source_in_a_read_only_folder_is_cut_over_only_once(app):
    Path(f"docs{signposts.SUFFIX}").touch()  # Nothing can be made in it, even by root.
    app.move("docs", "out/one")
    app.migrate("docs", "other/two")
    with pytest.raises(CheckFailed, match="already been cut over"):
        app.cutover("docs", "other/two")


@on(Faiss, ChromaFolders)
def test_a_migration_that_can_be_noted_nowhere_says_so(app, monkeypatch):
    def read_only(*_):
        raise PermissionError

    monkeypatch.setattr(signposts, "write_atomically", read_only)
    app.migrate("docs", "out/one")
    assert "always give --to" in " ".join(app.cutover("docs", "out/one").notices)
    if type(app) is Faiss:
        app.migrate("docs", "out/two")
        with pytest.raises(CheckFailed, match="already been cut over"):
            app.cutover("docs", "out/two")


@on(ChromaFolders)
def test_a_signpost_leaves_the_source_as_it_was_and_lapses_with_its_target(app):
    before = checksums(Path("docs"))
    app.move("docs", "one")
    shutil.rmtree("one")
    app.move("docs", "two")
    assert checksums(Path("docs")) == before and not Path("one").exists()


@on(Faiss)
def test_a_source_that_a_restored_copy_replaced_is_not_migrated(app):
    app.migrate("docs", "early")
    app.move("docs", "out/one")
    app.add("out/one", 100)
    app.rollback("docs", "out/one")
    with pytest.raises(InputError, match="restored later writes"):
        app.migrate("docs", "two")
    with pytest.raises(CheckFailed, match="restored later writes"):
        app.cutover("docs", "early")
    os.replace("out/one.restored.faiss", "docs")
    assert app.cutover("docs", "early").ok and app.added("early") == [100]


@on(Faiss)
def test_trying_again_does_not_forget_the_copy_that_took_the_late_writes(app):
    app.move("docs", "one")
    app.rollback("docs", "one")
    app.add("one", 100)
    with pytest.raises(InputError, match="restored later writes"):
        app.migrate("docs", "one")
    assert app.added("one.restored.faiss") == [100]


@on(Faiss, Qdrant)
def test_late_writes_reach_the_end_of_a_chain(app):
    app.move("docs", "one", "two", "three")
    app.add("docs", 100)
    report = app.cutover("docs", "one")
    assert report.ok and report.recovered.inserted == 1 and app.added("three") == [100]


@on(Faiss, Qdrant)
def test_late_writes_are_not_carried_back_to_a_source_that_has_moved_on(app):
    app.move("docs", "one")
    app.rollback("docs", "one")
    app.move("docs", "two")
    app.add("one", 100)
    with pytest.raises(CheckFailed, match="no longer serves"):
        app.rollback("docs", "one")
    assert app.rollback("docs", "one", changes="discard").ok and app.added("docs") == []


@on(Faiss)
def test_a_target_that_has_been_refitted_is_not_overwritten(app):
    app.migrate("docs", "one")
    app.add("one", 100)
    app.move("one", "two")
    for step in (app.migrate, app.cutover):
        with pytest.raises(CheckFailed, match="have since moved on"):
            step("docs", "one")
    os.remove("one")
    with pytest.raises(CheckFailed, match="have since moved on"):
        app.migrate("docs", "one")


@on(Edge)
def test_the_name_of_a_deleted_source_can_be_used_again(app):
    for source, target in [("docs", "one"), ("one", "docs"), ("docs", "two")]:
        shutil.rmtree(target, ignore_errors=True)
        app.move(source, target)
    app.add("two", 100)
    assert app.rollback("docs", "two").ok and app.added("docs") == [100]


@on(Faiss)
def test_damaged_state_nearby_stops_only_a_switch(app):
    app.move("docs", "one")
    Path("other.meanbit").mkdir()
    Path("other.meanbit/state.note").write_text("{")
    assert steps.verify("docs", to="one").ok and app.migrate("one", "two").rows == ROWS
    assert app.migrate("one", "two").rows == ROWS
    with pytest.raises(InputError, match="other is damaged"):
        app.cutover("one", "two")


@on(Faiss)
def test_a_backup_of_a_target_is_not_taken_for_it(app):
    app.move("docs", "one")
    shutil.copy("one", "backup")
    shutil.copytree("one.meanbit", "backup.meanbit")
    app.add("docs", 100)
    assert steps.cutover("docs").ok and (app.added("one"), app.added("backup")) == ([100], [])
    app.add("one", 101)
    assert steps.rollback("docs").ok and app.added("one.restored.faiss") == [100, 101]


@on(Faiss)
def test_a_deleted_target_holds_no_writes(app):
    app.move("docs", "one", "two")
    os.remove("two")
    app.add("docs", 100)
    assert app.cutover("docs", "one").ok and app.added("one") == [100]
    os.remove("one")
    app.move("docs", "out/three")
    assert app.added("out/three") == [100]


@on(Qdrant)
@pytest.mark.parametrize(
    "mend",
    [qdrant.downgrade, lambda *where: qdrant.rebuild(*where, scores="original")],
    ids=["downgrade", "rebuild"],
)
def test_a_target_that_lost_its_space_is_rolled_back(app, mend):
    app.move("docs", "one")
    app.add("one", 100)
    with app.open() as client:
        mend(client, "one")
    assert steps.status(*app.at("docs")).target_rows == ROWS + 1
    assert steps.verify(*app.at("docs")).ok
    assert app.rollback("docs", "one").ok and app.added("docs-live") == [100]


@on(Faiss)
@pytest.mark.parametrize("target", ["one", "out/one"])
@pytest.mark.parametrize("transfer", [os.rename, shutil.copytree])
def test_a_folder_that_is_moved_or_copied_keeps_its_way_back(app, tmp_path, transfer, target):
    app.move("docs", target)
    os.chdir(tmp_path)
    transfer("work", "new")
    os.chdir("new")
    app.add(target, 100)
    assert steps.rollback("docs").ok and app.added(f"{target}.restored.faiss") == [100]
    if transfer is shutil.copytree:
        assert steps.status(tmp_path / "work" / "docs").phase == "cut over"


@on(Faiss)
def test_a_name_too_long_to_roll_back_is_refused(app):
    for name in ("x" * 203, "é" * 102, "x" * 300):
        with pytest.raises(InputError, match="at most 202"):
            app.migrate("docs", name)
    assert sorted(os.listdir()) == ["docs", "out"]
    app.move("docs", longest := "x" * 202)
    app.add(longest, 100)
    assert app.rollback("docs", longest).ok


@on(Faiss)
def test_a_long_name_from_before_the_limit_is_rolled_back_once_renamed(app, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(file_store, "_LONGEST_NAME", 255)
        steps.migrate("docs", scores="original", to=(name := "x" * 240))
    steps.cutover("docs")
    app.add(name, 100)
    with pytest.raises(InputError, match="Rename it"):
        app.rollback("docs", name)
    for suffix in ("", ".meanbit"):
        os.rename(name + suffix, "one" + suffix)
    assert steps.rollback("docs").ok and app.added("one.restored.faiss") == [100]
