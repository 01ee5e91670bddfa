import json

import pytest

from tests.support.processes import truth_server
from ttft.engine.settings import DEMO_MODEL
from ttft.engine.weights.pull import pull
from ttft.predict.catalogue import table
from ttft.predict.models import find_shape, known_shapes

LLAMA = ("--model", "Llama-3.1-8B", "--hardware", "H100-SXM")
DEEPSEEK_CONFIG = {
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "vocab_size": 102400,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


@pytest.fixture
def estimate(cli):
    def run(*arguments):
        outcome = cli("estimate", *arguments, "--json")
        assert outcome.status == 0, outcome.err
        return outcome.json

    return run


@pytest.mark.parametrize("shape", known_shapes(), ids=lambda shape: shape.name)
def test_parameter_counts_follow_from_the_architecture(shape):
    row = table("models")[shape.name]
    assert shape.params / 1e9 == pytest.approx(float(row["params_b"]), abs=0.011)
    assert shape.active_params / 1e9 == pytest.approx(float(row["active_body_params_b"]), abs=0.002)


def test_a_hub_id_a_gguf_and_a_config_give_the_models_own_shape(tmp_path):
    for name in (DEMO_MODEL, str(pull(DEMO_MODEL))):
        assert find_shape(name).params == pytest.approx(134.5e6, rel=0.001)
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"text_config": DEEPSEEK_CONFIG}), encoding="utf-8-sig")
    assert find_shape(str(tmp_path)).params == find_shape("DeepSeek-V2-Lite").params
    for spell in (str, float):
        config = {name: spell(v) if type(v) is int else v for name, v in DEEPSEEK_CONFIG.items()}
        path.write_text(json.dumps(config))
        assert find_shape(str(path)).params == find_shape("DeepSeek-V2-Lite").params


@pytest.mark.parametrize(
    "name", ["llama3.1:8b", "meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b-instruct-q4_K_M"]
)
def test_other_spellings_of_a_name(name):
    assert find_shape(name).name == "Llama-3.1-8B"


def test_the_figures_add_up(estimate):
    result = estimate(*LLAMA, "--input-tokens", 4096, "--round-trip", 30, "--new-connection")
    low_ms, high_ms = result["ttft_range_ms"]
    assert low_ms < result["ttft_ms"] < high_ms and result["breakdown_ms"]["handshakes"] == 60
    assert sum(result["breakdown_ms"].values()) == pytest.approx(result["ttft_ms"], abs=0.1)
    assert result["total_ms"] == pytest.approx(result["ttft_ms"] + 199 * result["itl_ms"], abs=0.2)
    assert (result["bound_by"], result["itl_bound_by"]) == ("compute", "memory bandwidth")
    # No kernel beats the peak rate, or reads the weights faster than the memory allows.
    assert (
        result["breakdown_ms"]["compute"] > 2 * 6.979 * 4096 / 989 and result["itl_ms"] > 15 / 3.35
    )


@pytest.mark.parametrize(
    ("flags", "low", "high"),
    [
        ("--precision fp8", 0.5, 0.8),
        ("--tensor-parallel 4", 0.3, 0.7),
        ("--cached-tokens 7000", 0.1, 0.3),
        ("--cold", 20, 50),
        ("--cpu-layers 16", 2, 4),
    ],
)
def test_each_lever_moves_the_wait(estimate, flags, low, high):
    before, after = (estimate(*LLAMA, "--input-tokens", "8k", *f.split()) for f in ("", flags))
    assert low < after["ttft_ms"] / before["ttft_ms"] < high


def test_attention_is_quadratic_but_for_a_window():
    dense, windowed = find_shape("Llama-3.1-8B"), find_shape("gpt-oss-20b")
    assert dense.layer_pairs(8000) == 4 * dense.layer_pairs(4000)
    assert windowed.layer_pairs(8000) == pytest.approx(12 * 8000**2 / 2 + 12 * 128 * 8000, rel=0.01)


def test_memory(estimate):
    full, half = (
        estimate(*LLAMA, "--kv-precision", p, "--input-tokens", 7992) for p in ("fp16", "fp8")
    )
    assert full["memory"]["sequence_gb"] == 1 and 50 < full["memory"]["sequences"] < 62
    assert half["memory"]["sequences"] // 2 == full["memory"]["sequences"]
    large = ("--model", "Llama-3.1-70B", "--hardware", "RTX 4090")
    assert estimate(*large)["fits"] is False and estimate(*large)["memory"]["sequences"] == 0
    offloaded = estimate(*large, "--engine", "ollama")
    assert not offloaded["fits"] and offloaded["itl_bound_by"] == "layers on the CPU"


def test_a_profile_as_the_hardware(estimate, profile):
    assert estimate("--hardware", profile(), "--input-tokens", 500)["ttft_ms"] == 510
    scaled = estimate("--hardware", profile(model="qwen3:8b"), "--model", "Qwen3-32B")
    assert scaled["breakdown_ms"]["compute"] == pytest.approx(2000 * 31.206 / 6.946, rel=0.001)


def test_several_values_give_a_table_and_a_plot(cli, estimate, tmp_path):
    flags = (*LLAMA, "--hardware", "tflops=100,bandwidth=900,memory=24", "--input-tokens", "100,1k")
    assert len(estimate(*flags)["estimates"]) == 4
    out = cli("estimate", *flags, "--html", "page.html").out
    assert "█" in out and max(map(len, out.splitlines())) <= 80
    assert "error_y" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model Lama-3-8B --hardware L4", "Llama-3.1-8B"),
        ("--model Qwen3-8B --hardware H100", "H100-SXM, H100-PCIe"),
        ("--model Qwen3-8B --hardware tflops=0,bandwidth=1,memory=1", "above 0"),
        ("--model Qwen3-8B --hardware L4 --precision fp9", "fp8"),
        ("--model Qwen3-8B --hardware L4 --engine vlm", "vllm"),
        ("--model Qwen3-8B --hardware L4 --input-tokens 0", "whole numbers"),
        ("--model Qwen3-8B --hardware L4 --cached-tokens 9000", "part of the prompt"),
        ("--model cut.gguf --hardware L4", "damaged"),
        ("--model empty.json --hardware L4", "num_hidden_layers"),
        ("--model Qwen3-8B --hardware empty.json", "not a doctor's profile"),
        ("--hardware L4", "--model"),
    ],
)
def test_bad_input(cli, tmp_path, flags, words):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\x03\0\0\0" + b"\x01\0\0\0\0\0\0\0" * 2 + b"\xff" * 8)
    (tmp_path / "empty.json").write_text("{}")
    outcome = cli("estimate", *flags.split())
    assert outcome.status == 2 and words in outcome.words


def test_the_doctor_prices_other_models_and_hardware(cli):
    with truth_server(
        "--model Qwen3-32B --ttft-ms 5 --itl-ms 1 --per-prompt-token-us 900"
    ) as truth:
        flags = ("--budget", 3, "--input-tokens", 600, "--hardware", "H100-PCIe", "--out", "run")
        findings = cli("doctor", truth.url, *flags, "--json").json["findings"]
    (slow,) = [finding for finding in findings if finding["cause"] == "slow-prefill"]
    assert 100 < slow["gain_ms"] < 540 and "a mixture of experts" in slow["fix"]
    assert slow in cli("report", "run", "--json").json["findings"]
