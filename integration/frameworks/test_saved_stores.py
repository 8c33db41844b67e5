"""A saved FAISS store keeps what it accepted, and is served only while it is the live one."""

import copy
import datetime as dt
import enum
import os
import re
import shutil
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from langchain_community.vectorstores import FAISS as PlainFAISS
from langchain_core.embeddings import DeterministicFakeEmbedding

from meanbit.adapters.frameworks import rows
from meanbit.adapters.langchain import FAISS
from meanbit.adapters.llamaindex import FaissVectorStore
from meanbit.core.errors import InputError
from meanbit.migrate import cutover, migrate, rollback

MODEL = DeterministicFakeEmbedding(size=16)
TEXTS = [f"note {row}" for row in range(40)]
STORED = Path(__file__).with_name("stored")

VALUES = {
    "date": dt.date(2020, 2, 29),
    "naive": dt.datetime(2020, 1, 2, 3, 4, 5, 6),
    "offset": dt.datetime(2020, 1, 2, tzinfo=dt.timezone(dt.timedelta(minutes=-90))),
    "repeated hour": dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
    "clock": [dt.time(1, 2, tzinfo=dt.UTC), dt.timedelta(-3, 5, 7)],
    "containers": [(1, (2, [3])), {4}, frozenset({("a", 1)}), OrderedDict(b=1, a=2), (), {}],
    "bytes": [b"\xff\x00", bytearray(b"x")],
    "numbers": [float("nan"), float("-inf"), -0.0, 2**80, True, 1 - 2j, Fraction(1, 3)],
    "keys": {1: "int", "1": "text", None: 0, (1, 2): 0},
    "numpy": [np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.str_("")],
    "arrays": [np.eye(2, dtype=np.float16), np.datetime64("2020-01-02")],
    "pandas": [pd.Timestamp("2021-10-31 01:30:00.000000001Z").tz_convert("Europe/Oslo"), pd.NaT],
    "others": [Decimal("1.10"), UUID(int=7), Path("a/b"), pd.NA],
    "typed": {"date": "only a dict"},
    7: "a number as the key",
}


class OffCentre(DeterministicFakeEmbedding):
    def embed_documents(self, texts):
        return (np.array(super().embed_documents(texts)) + 1).tolist()


class Colour(enum.StrEnum):
    RED = "red"


def save_plain(folder, texts=TEXTS, metadata=None):
    PlainFAISS.from_texts(texts, MODEL, [metadata or {}] * len(texts), texts).save_local(folder)


def upgrade(folder, to="index.upgraded", scores="original"):
    migrate(folder / "index.faiss", scores=scores, to=folder / to)
    cutover(folder / "index.faiss", to=folder / to)


def load(folder, *name, **options):
    return FAISS.load_local(folder, MODEL, *name, allow_dangerous_deserialization=True, **options)


def contents(store):
    return {each.page_content for each in store.similarity_search("note", 999)}


@pytest.fixture
def folder(tmp_path):
    """Cut over, and saved with one more document."""
    save_plain(tmp_path / "store")
    upgrade(tmp_path / "store")
    store = load(tmp_path / "store")
    store.add_texts(["later"])
    store.save_local(tmp_path / "store")
    return tmp_path / "store"


def test_metadata_comes_back_as_it_went_in(tmp_path):
    save_plain(tmp_path, metadata=VALUES)
    upgrade(tmp_path)
    store = load(tmp_path)
    store.add_texts(["new", "simple"], [VALUES, {"typed": [1]}], [0, "simple"])
    store.save_local(tmp_path)
    found = FAISS.load_local(tmp_path, MODEL).get_by_ids(["note 3", 0, "simple"])
    assert [repr(each.metadata) for each in found] == [repr(VALUES), repr(VALUES), "{'typed': [1]}"]


@pytest.mark.parametrize("value", [Colour.RED, [{"deep": range(3)}], np.array([None])])
def test_other_values_are_refused_by_document_and_key(folder, tmp_path, value):
    store, odd = load(folder), {"fine": 1, "odd": value}
    named = pytest.raises(InputError, match=r"'odd' of document 'note 0'")
    with named:
        store.add_texts(["changed"], [odd], ["note 0"])
    assert contents(store) == {*TEXTS, "later"}
    with named:
        FAISS.from_texts(TEXTS, MODEL, [odd] * 40, TEXTS, scores="original")
    store.get_by_ids(["note 0"])[0].metadata.update(odd)
    with named:
        store.save_local(folder)
    assert load(folder).get_by_ids(["note 0"])[0].metadata == {}
    save_plain(tmp_path, metadata=odd)
    upgrade(tmp_path)
    with named:
        load(tmp_path)


@pytest.mark.parametrize(
    ("texts", "metadata"), [([*TEXTS, "new"], None), (TEXTS[:30], None), (TEXTS, {"new": 1})]
)
def test_a_plain_rebuild_stops_loading_until_it_is_migrated(folder, texts, metadata):
    running = load(folder)
    save_plain(folder, texts, metadata)
    with pytest.raises(InputError, match="changed since it was migrated"):
        running.save_local(folder)
    with pytest.raises(InputError, match="changed since it was migrated") as refusal:
        load(folder)
    for pattern in re.search("move away (.*), and", str(refusal.value))[1].split():
        for path in list(folder.glob(pattern)):
            shutil.move(path, folder.parent)
    upgrade(folder)
    assert contents(load(folder)) == set(texts)


def test_a_plain_rebuild_can_be_left_behind(folder):
    save_plain(folder, TEXTS[:30])
    load(folder, check_source=False).save_local(folder)
    assert contents(load(folder)) == {*TEXTS, "later"}


def test_a_plain_store_saved_over_a_new_upgraded_one_is_noticed(tmp_path):
    FAISS.from_texts(TEXTS, MODEL, scores="original").save_local(tmp_path)
    save_plain(tmp_path)
    with pytest.raises(InputError, match="changed since"):
        load(tmp_path)
    FAISS.from_texts(TEXTS[:5], MODEL, scores="original").save_local(tmp_path)
    assert contents(load(tmp_path)) == set(TEXTS[:5])


def test_copying_the_folder_or_deleting_the_plain_store_is_no_change(folder, tmp_path):
    copied = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    (copied / "index.faiss").touch()
    rollback(folder / "index.faiss")
    assert "later" in contents(load(copied))
    for name in ("index.faiss", "index.pkl"):
        (copied / name).unlink()
    assert "later" in contents(load(copied))


@pytest.mark.parametrize("saved", [False, True])
def test_after_a_rollback_the_store_is_plain_and_has_every_write(tmp_path, saved):
    save_plain(tmp_path)
    upgrade(tmp_path)
    running, texts = load(tmp_path), set(TEXTS)
    if saved:
        texts.update(running.add_texts(["later"], ids=["later"]))
        running.save_local(tmp_path)
    rollback(tmp_path / "index.faiss")
    with pytest.raises(InputError, match="rolled back"):
        running.save_local(tmp_path)
    for text in ("first", "second"):
        store = load(tmp_path)
        assert (type(store), contents(store)) == (PlainFAISS, texts)
        texts.update(store.add_texts([text], ids=[text]))
        store.save_local(tmp_path)
    (tmp_path / "index.upgraded.restored.faiss").unlink(missing_ok=True)
    upgrade(tmp_path, "index-v2.upgraded")
    assert (type(load(tmp_path)), contents(load(tmp_path))) == (FAISS, texts)


@pytest.mark.parametrize(
    ("to", "scores"),
    [("index-v2", "original"), ("new.faiss", "centred"), ("../far/away.upgraded", "original")],
)
def test_whatever_target_was_cut_over_to_is_loaded_and_saved(tmp_path, monkeypatch, to, scores):
    monkeypatch.setitem(globals(), "MODEL", OffCentre(size=16))
    home = tmp_path / "before"
    save_plain(home / "store")
    upgrade(home / "store", to, scores)
    store = load(home / "store")
    store.add_texts(["later"])
    store.save_local(home / "store")
    folder = home.rename(tmp_path / "after") / "store"
    assert not (folder / "index.upgraded").exists()
    assert contents(FAISS.load_local(folder, MODEL)) == {*TEXTS, "later"}
    migrate(folder / to, scores="original", to=folder / "refit")
    assert "index_name='refit'" in cutover(folder / to, to=folder / "refit").notices[0]
    store = load(folder, "refit")
    store.delete(["note 0"])
    store.save_local(folder)
    assert contents(load(folder, "refit")) == {*TEXTS[1:], "later"}
    save_plain(folder, TEXTS[:30])
    with pytest.raises(InputError, match="changed since it was migrated"):
        load(folder, "refit")


def test_a_crash_between_the_two_files_never_pairs_them_wrongly(tmp_path, monkeypatch):
    FAISS.from_texts(TEXTS, MODEL, scores="original").save_local(tmp_path)
    replace = os.replace

    def crash(source, target):
        if str(source).endswith(".next"):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(rows.os, "replace", crash)
    with pytest.raises(KeyboardInterrupt):
        FAISS.from_texts(TEXTS[::-1], MODEL, scores="original").save_local(tmp_path)
    assert load(tmp_path).similarity_search("note 3", 1)[0].page_content == "note 3"


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_copy_goes_its_own_way(folder, as_bytes):
    store = load(folder)
    if as_bytes:
        content = store.serialize_to_bytes()
        twin = FAISS.deserialize_from_bytes(content, MODEL, allow_dangerous_deserialization=True)
    else:
        twin = copy.deepcopy(store)
    twin.delete(["note 0"])
    twin.add_embeddings([("zero", [0.0] * 16)])
    assert isinstance(twin, PlainFAISS)
    assert contents(twin) == {*TEXTS[1:], "later", "zero"}
    assert contents(store) == {*TEXTS, "later"}


@pytest.mark.parametrize("opened_first", [False, True])
def test_a_langchain_store_of_version_0_2_opens_and_notices_a_rebuild(tmp_path, opened_first):
    folder = shutil.copytree(STORED / "langchain", tmp_path / "store")
    if opened_first:
        (hit,) = FAISS.load_local(folder, MODEL).similarity_search("later", 1)
        assert (hit.page_content, hit.metadata) == ("later", {"typed": [1, None]})
    os.utime(folder / "index.documents.json", (0, 0))
    save_plain(folder, TEXTS[:30] if opened_first else TEXTS[::-1])
    with pytest.raises(InputError, match="changed since it was migrated"):
        load(folder)


def test_a_llamaindex_store_of_version_0_2_opens(tmp_path):
    folder = shutil.copytree(STORED / "llamaindex", tmp_path / "store")
    store = FaissVectorStore.from_persist_dir(str(folder))
    store.delete("even")
    assert store.client.ids.tolist() == [1, 3]
