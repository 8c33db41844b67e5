"""Filters that we judge or remember give what Chroma's own `get` does."""

import random
from concurrent.futures import ThreadPoolExecutor

import chromadb
import pytest
from chromadb.errors import ChromaError

from integration.chroma.support import assert_exact, names
from meanbit.adapters.chroma import wrap
from meanbit.adapters.chroma.api import RawCollection
from meanbit.adapters.chroma.layouts.compact import search
from meanbit.adapters.chroma.layouts.compact.filters import Where
from meanbit.adapters.chroma.layouts.compact.in_folder import matches

SCALARS = [-2, -1, 0, 1, 2, -1.5, 0.0, 1.0, 1.5, 2.25, True, False, "", "1", "a", "A", "é", "a\0b"]
LISTS = [[1, 2], [0], [1.0, 1.5], [True], [False, True], ["a", "1"], ["é"]]
TEXTS = [None, "", "a%b", "a_b", "axb", "A\\b", "Été long", "été", "ab\0cd", "x", "line\nbreak"]
PIECES = ["a", "A", "%", "a_b", "\\", "été", "Été l", "cd", "ab", "e\nb", "x", "long"]


def conditions():
    for value in SCALARS:
        yield value
        yield from ({name: value} for name in ("$eq", "$ne", "$contains", "$not_contains"))
        if type(value) in (int, float):
            yield from ({name: value} for name in ("$gt", "$gte", "$lt", "$lte"))
    yield from ({name: values} for values in LISTS for name in ("$in", "$nin"))


def test_every_operator_is_judged_as_chroma_does(plain):
    values, draw = [*SCALARS, *LISTS, None, 2**53 + 1], random.Random(0)
    records = [None if value is None else {"v": value} for value in values]
    texts, ids = [TEXTS[n % len(TEXTS)] for n in range(len(values))], names(len(values))
    bare = plain.create_collection("docs", embedding_function=None)
    # Each key first has a value of another type.
    bare.add(ids, [[1.0]] * len(ids), [{"v": value} for value in draw.choices(SCALARS, k=len(ids))])
    bare.update(ids, [[1.0]] * len(ids), [record or {"v": None} for record in records], texts)
    stored = bare.get()
    wheres = [{"v": condition} for condition in conditions()]
    on_texts = [{name: piece} for piece in PIECES for name in ("$contains", "$not_contains")]
    wheres += [{"#document": each} for each in on_texts[:6]]
    for simple in (wheres, on_texts):
        simple += [{draw.choice(["$and", "$or"]): draw.sample(simple, 2)} for _ in range(25)]
    asked = [*((where, None) for where in wheres), *((None, each) for each in on_texts)]
    asked += [(draw.choice(wheres), draw.choice(on_texts)) for _ in range(25)]
    for where, on_text in asked:
        judged = Where(where, on_text)
        ours = [name for row, name in enumerate(stored["ids"]) if judged.passed(stored, row)]
        assert ours == bare.get(None, where, None, None, on_text, [])["ids"], (where, on_text)
    for where, on_text in [(None, {"$regex": "a"}), ({"v": 0.1 + 0.2}, None), ({"v": 2**60}, None)]:
        assert not Where(where, on_text).is_judged_here


@pytest.fixture
def listings(monkeypatch):
    """The filters whose matches Chroma has been asked to list."""
    asked, ids = [], RawCollection.ids

    def counted(raw, **filters):
        asked.extend(filter(None, map(filters.get, ("where", "where_document"))))
        return ids(raw, **filters)

    monkeypatch.setattr(RawCollection, "ids", counted)
    return asked


def tenants(client, space, rows, **settings):
    docs = client.create_collection("docs", space=space, **settings)
    records = [{"tenant": n % 20, "half": n % 2} for n in range(len(rows))]
    docs.add(names(len(rows)), rows, records, [f"text {n % 9}" for n in range(len(rows))])
    return docs


def assert_as_chroma(docs, queries, **asked):
    found = docs.get(include=["embeddings"], **asked)
    reply = docs.query(queries, **asked)
    assert_exact(reply, docs.space, queries, found["embeddings"], 10, found["ids"])


def test_remembered_matches_follow_every_write(plain, spaces, rows, queries, listings):
    docs, bare = tenants(wrap(plain), spaces["compact"], rows[:400]), plain.get_collection("docs")
    filters = [{"where": {"tenant": 3}}, {"where_document": {"$not_contains": "4"}}]
    filters.append({"where_document": {"$regex": "t [12]$"}})
    draw = random.Random(0)
    for step in range(24):
        ids, records = list(map(str, draw.sample(range(420), 9))), [{"tenant": 3 + step % 2}] * 9
        texts, vectors = [f"text {step % 5}"] * 9, rows[400 + 8 * step :][:9] + step / 100
        if step == 16:
            assert listings.count({"tenant": 3}) == 1
        writer = docs if step < 16 else bare
        if step % 4 == 0:
            writer.delete(ids)
        elif step % 4 == 1 or writer is bare:
            writer.update(ids, metadatas=records)
        else:
            (docs.add if step % 4 == 2 else docs.upsert)(ids, vectors, records, texts)
        for asked in filters:
            assert_as_chroma(docs, queries, **asked)


def test_an_unwrapped_write_inside_one_of_ours_is_noticed(plain, spaces, rows, monkeypatch):
    docs, send = tenants(wrap(plain), spaces["compact"], rows[:400]), RawCollection.send
    docs.query(rows[0], where={"tenant": 3})

    def crowded(raw, method, **columns):
        plain.get_collection("docs").update(["0"], metadatas=[{"tenant": 3}])
        return send(raw, method, **columns)

    monkeypatch.setattr(RawCollection, "send", crowded)
    docs.add(["new"], rows[400])
    assert docs.query(rows[0], where={"tenant": 3})["ids"][0][0] == "0"


def test_the_least_used_matches_are_forgotten(plain, spaces, rows, listings, monkeypatch):
    monkeypatch.setattr(matches, "MOST_BYTES", 2000)
    docs = tenants(wrap(plain), spaces["compact"], rows[:400])
    for tenant in (0, 1, 0, 2, 0, 1):
        docs.query(rows[0], where={"tenant": tenant})
    assert [each["tenant"] for each in listings] == [0, 1, 2, 1]


@pytest.mark.parametrize("servable", [False, True])
def test_a_broad_filter_needs_no_listing(
    plain, spaces, rows, queries, listings, monkeypatch, servable
):
    monkeypatch.setattr(search, "_TRIED_SHARE", 1)
    schema = chromadb.Schema().delete_index(chromadb.IntInvertedIndexConfig(), key="closed")
    docs = tenants(wrap(plain, servable=servable), spaces["compact"], rows, schema=schema)
    narrow = {"tenant": 3}
    for asked in ({"where": {"half": 1}}, {"where_document": {"$not_contains": "4"}}):
        assert_as_chroma(docs, queries, **asked)
    assert_as_chroma(docs, queries, where=narrow)
    assert [each for each in listings if "kind" not in each and "~mbt" not in each] == [narrow]
    with pytest.raises(ChromaError, match="closed"):
        docs.query(queries[0], where={"closed": {"$ne": 1}})


def test_threads_filter_while_wrapped_and_unwrapped_clients_write(plain, spaces, rows):
    tenants(wrap(plain), spaces["compact"], rows[:400])

    def work(tenant):
        docs, bare = wrap(plain).get_collection("docs"), plain.get_collection("docs")
        for row in range(10 * tenant, 10 * tenant + 8):
            docs.upsert([str(row)], rows[row], [{"tenant": tenant}])
            assert docs.query(rows[row], where={"tenant": tenant})["ids"][0][0] == str(row)
            bare.delete([str(row)]) if row % 2 else bare.update([str(row)], None, [{"tenant": 0}])
            assert docs.query(rows[row], where={"tenant": tenant})["ids"] == [[]]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [40, 45, 50]))
