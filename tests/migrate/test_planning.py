import shlex

import faiss
import numpy as np
import pytest

from meanbit.migrate import migrate, plan, verify


def by_label(made):
    return {choice.label: choice for choice in made.choices}


def test_a_plan_writes_nothing_and_its_command_names_a_free_target(tmp_path, cone, monkeypatch):
    monkeypatch.setattr("meanbit.migrate.study.verdict.WORTHWHILE_BYTES", -np.inf)
    monkeypatch.setattr("meanbit.migrate.study.verdict.SLOWER", np.inf)
    source = tmp_path / "my docs.npy"
    np.save(source, cone(2000, 64))
    (tmp_path / "my docs.upgraded").write_text("taken")
    made = plan(source, queries=cone(90, 64, seed=1), threshold=0.87)
    assert len(list(tmp_path.iterdir())) == 2
    assert made.should_migrate and not made.stand_ins and made.thresholds.translation.new < 0.6
    assert shlex.split(made.command)[:7] == [
        *(
            "meanbit",
            "migrate",
            str(source),
            "--scores",
            "original",
            "--to",
            str(tmp_path / "my docs-v2.upgraded"),
        )
    ]
    chosen, alone = by_label(made)[made.recommended], made.choices[0]
    assert chosen.recall.low <= chosen.recall.value <= chosen.recall.high
    assert chosen.ram["codes"] == 2000 * 8 and chosen.ram["shared matrix"] > 0
    assert "originals" not in chosen.ram and chosen.disk["originals"] == 2000 * 64 * 4
    assert made.peak_ram == sum(alone.ram.values()) + sum(chosen.ram.values())
    assert any("disk in use grows" in notice for notice in made.notices)


def test_a_zero_vector_rules_out_centred_scores_and_nothing_else(cone):
    index, vectors = faiss.IndexFlatL2(32), cone(500, 32)
    vectors[123] = 0
    index.add(vectors)
    made = plan(index)
    centred = by_label(made)["centred floats"]
    assert centred.meets_target is False and "id 123 is a zero vector" in centred.notes[0]
    assert made.thresholds is None and "--scores original" in made.command


def test_judgements_that_favour_centring_change_the_advice():
    # Each document leans on the common direction by its own amount, which drowns the topic.
    random = np.random.default_rng(0)
    topics = random.standard_normal((300, 32)) / 6
    common = np.eye(1, 32)
    documents = topics + common * random.uniform(1, 3, (300, 1))
    queries = 0.5 * topics[:100] + 6 * common + random.standard_normal((100, 32)) / 40
    qrels = {row: {row: 1} for row in range(100)}
    made = plan(documents, queries=queries, qrels=qrels)
    assert made.ranking.recommended != "original" and "--scores centred" in made.command
    assert made.should_migrate and not plan(documents, queries=queries).should_migrate


def test_on_e5_the_forecast_holds_and_beats_raw_signs(real_set, tmp_path):
    data = real_set("scifact-e5")
    figures = {}
    for codec in ("binary", "allocated"):
        flags = {"codec": codec, "rescore": "none", "recall": 0.1, "queries": data.all_queries}
        report = migrate(data.corpus, scores="original", to=tmp_path / codec, **flags)
        measured = verify(data.corpus, to=tmp_path / codec, queries=data.all_queries)
        assert measured.ok
        assert report.forecast.value == pytest.approx(measured.recall.value, abs=0.03)
        figures[codec] = measured.recall.value
    assert figures["allocated"] > figures["binary"] + 0.3
