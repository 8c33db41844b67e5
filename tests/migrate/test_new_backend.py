from meanbit.adapters import registry
from meanbit.migrate import cutover, diagnose, drift, migrate, plan, rollback, status, verify
from tests.migrate.shelf import SHELVES, Box, Shelf


def test_one_module_and_one_line_in_the_registry_give_every_step(cone, monkeypatch):
    line = registry.Backend("tests.migrate.shelf", ("shelf",), ())
    monkeypatch.setattr(registry, "BACKENDS", (line, *registry.BACKENDS))
    shelf, vectors, docs = Shelf("shelf:a"), cone(301, 16), ("shelf:a", "docs")
    monkeypatch.setitem(SHELVES, "shelf:a", shelf)
    source = shelf.boxes["docs"] = Box("docs", 16)
    source.rows = dict(enumerate(vectors[:300]))

    assert diagnose(*docs).diagnosis.verdict == "narrow"
    assert [choice.label for choice in plan(*docs).choices] == ["leave it alone", "floats"]
    assert migrate(*docs, scores="centred", to="new").rows == 300
    del source.rows[7]
    assert [found.ids for found in verify(*docs).differences] == [[7]]
    assert cutover(*docs).ok and shelf.open("docs").name == "new"
    assert drift(*docs).ok and status(*docs).phase == "cut over"
    shelf.open("docs").rows[300] = vectors[300]
    assert rollback(*docs).ok and shelf.open("docs") is source
    assert source.rows.keys() == set(range(301)) - {7}
