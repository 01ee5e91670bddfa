import json

import pytest

from tests.support.logits import Stepper
from tests.support.tiny_models import VARIANTS, write_safetensors_model
from ttft.engine.backends.llama import load_model


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "model").mkdir()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_is_converted_once_and_tokenises_as_its_own_tokenizer(cli, tmp_path, variant):
    from tokenizers import Tokenizer

    write_safetensors_model(tmp_path / "model", variant)
    first, second = (cli("pull", "model", "--quantize", "q8_0") for _ in range(2))
    assert first.out == second.out and "Converting" in first.err and not second.err
    model, text = load_model(tmp_path / first.out.strip()), "the stern 1234 thé"
    reference = Tokenizer.from_file(str(tmp_path / "model/tokenizer.json"))
    assert model.tokenize(text) == reference.compile().encode(text, add_special_tokens=False).ids
    with Stepper(model) as stepper:
        assert stepper.logits(model.tokenize(text)).std() > 0.1
    model.close()


def test_a_folder_of_ggufs_gives_the_one_asked_for(cli, tmp_path):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q8_0.gguf"):
        (tmp_path / "model" / name).write_bytes(b"GGUF")
    assert cli("pull", "model").out.endswith("/m-Q8_0.gguf\n")
    assert cli("pull", "model", "--quantize", "q4_k_m").out.endswith("/m-Q4_K_M.gguf\n")
    assert "m-Q4_K_M.gguf" in cli("pull", "model", "--quantize", "q6_k").words


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", json.dumps({"model_type": "gpt2"}), "'gpt2' family"),
        ("config.json", "{", "no readable config.json"),
        ("model.safetensors", "cut", "model"),
    ],
)
def test_a_model_that_cannot_be_converted_gets_one_message(cli, tmp_path, name, content, message):
    write_safetensors_model(tmp_path / "model", "qwen2")
    (tmp_path / "model" / name).write_text(content)
    outcome = cli("pull", "model")
    assert outcome.status == 2 and message in outcome.words
    assert not list(tmp_path.glob("cache/ttft/models/*"))


def test_a_damaged_gguf_gets_one_message(cli, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0")
    outcome = cli("serve", "m.gguf", "--port", 0)
    assert outcome.status == 2 and "Can't load" in outcome.words
