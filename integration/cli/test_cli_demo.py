import pytest

from meanbit import InputError
from meanbit.cli.demo_texts import Encoder


def test_demo_upgrades_real_embeddings(cli):
    pytest.importorskip("onnxruntime")
    try:
        Encoder(None)
    except InputError as error:
        pytest.skip(str(error))
    found = cli("demo", "--texts", 300, "--keep", "kept", "--json").json
    assert found["after"]["recall"] > 0.9
    assert found["after"]["ram_bytes"] * 20 < found["before"]["ram_bytes"]
    assert found["after"]["best_score"] == pytest.approx(found["before"]["best_score"], abs=1e-5)
    cli("verify", "kept/docstrings.faiss", "--to", "kept/upgraded")


def test_demo_names_a_missing_model_file(cli):
    pytest.importorskip("onnxruntime")
    assert "tokenizer.json" in cli("demo", "--model", ".", status=2).err
