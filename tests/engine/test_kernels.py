"""OpenVINO's path against llama.cpp's, and the choice between them."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tiny_models
from tests.support.float_model import float_logits, mean_divergence
from tests.support.logits import Stepper, logits_along
from tests.support.processes import served
from tests.support.tiny_models import VARIANTS
from ttft.engine.backends import backend_of
from ttft.engine.backends.openvino.pages import BLOCK_TOKENS, BlockTables
from ttft.engine.chat.requests import Common
from ttft.engine.gguf_file import GgufFile
from ttft.engine.kernel_choice import choose_kernels
from ttft.engine.sampling import pick
from ttft.engine.settings import EngineSettings, Kernels, KvType
from ttft.engine.weights.pull import pull
from ttft.errors import InputError
from ttft.schedule.cells import Cells

PROMPT = random.Random(0).choices(range(3, 250), k=150)


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ttft" / "kernels"


def logits_of(path, kernels):
    model = backend_of(kernels).load_model(path)
    with Stepper(model, step_tokens=70) as stepper:
        logits = stepper.logits(PROMPT)
    model.close()
    return logits


def distance(logits, reference):
    return np.std(logits - reference) / np.std(reference)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_gives_the_logits_that_llama_cpp_does(tiny_gguf, own_cache, variant):
    path = tiny_gguf(variant)
    assert distance(logits_of(path, Kernels.OPENVINO), logits_of(path, Kernels.LLAMA)) < 0.01


@pytest.mark.parametrize(
    ("quantization", "kind"),
    [("q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("q4_k_m", "Q4_K"), ("q5_k_m", "Q5_K"), ("q6_k", "Q6_K")],
)
def test_quantised_weights_act_as_their_floats_do(
    tiny_gguf, own_cache, monkeypatch, quantization, kind
):
    monkeypatch.setattr(tiny_models, "HIDDEN", 256)  # The K types need rows of so many.
    path = pull(str(tiny_gguf("llama3")), quantization)
    assert kind in {each.kind.name for each in GgufFile(path).tensors.values()}
    as_floats = float_logits(path, PROMPT)[-1]
    assert distance(logits_of(path, Kernels.OPENVINO_F32), as_floats) < 0.05
    assert distance(logits_of(path, Kernels.OPENVINO), as_floats) < 0.1


def test_the_real_model_keeps_to_the_chances_of_a_float_run(demo_gguf):
    model = backend_of(Kernels.OPENVINO).load_model(demo_gguf)
    tokens = model.tokenize((Path(__file__).parents[2] / "LICENSE").read_text().upper())[:240]
    ends, logits = logits_along(model, tokens, stride=12)
    assert mean_divergence(logits, float_logits(demo_gguf, tokens)[ends]) < 0.01


@pytest.fixture(scope="module", params=["demo", "llama2", "llama3", "qwen2"])
def vocabularies(request, demo_gguf, tiny_gguf):
    path = demo_gguf if request.param == "demo" else tiny_gguf(request.param)
    names = (Kernels.OPENVINO, Kernels.LLAMA)
    return [backend_of(name).load_model(path, has_weights=False) for name in names]


PIECES = ("the", " ", "  ", "\n", "12345", "'s", "é", "中", "🙂", "<|im_end|>", "\t", "Stern.", "_")


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_text_gives_the_tokens_that_it_does_in_llama_cpp(vocabularies, text):
    ours, theirs = vocabularies
    assert ours.tokenize(text) == theirs.tokenize(text)


def test_tokens_give_the_text_and_have_the_roles_that_they_do_in_llama_cpp(vocabularies):
    def described(model):
        tokens = range(model.vocabulary_size)
        pieces = [(model.piece(token), model.piece(token, True)) for token in tokens]
        return pieces, model.end_tokens, model.control_tokens, model.wants_first_token

    assert described(vocabularies[0]) == described(vocabularies[1])


@pytest.mark.parametrize("seed", range(5))
def test_whatever_fits_the_cells_fits_the_blocks_and_each_slot_keeps_its_tokens(seed):
    rng, slots = random.Random(seed), 6
    cells, pages = Cells(400, slots), BlockTables(400, slots)
    cache, held = np.zeros((pages.block_count, BLOCK_TOKENS), int), [[] for _ in range(slots)]
    for step in range(1, 1500):
        slot, source = rng.sample(range(slots), 2)
        if not held[slot] and held[source]:
            held[slot] = held[source][: rng.randint(1, len(held[source]))]
            cells.share(source, slot, len(held[slot]))
            pages.share(source, slot, len(held[slot]))
        elif cells.free and rng.random() < 0.7:
            start, count = len(held[slot]), rng.randint(1, min(cells.free, 50))
            cells.add(slot, count)
            if copy := pages.make_writable(slot, start, start + count):
                cache[copy[1]] = cache[copy[0]]
            for at in range(start, start + count):
                cache[pages.tables[slot][at // BLOCK_TOKENS], at % BLOCK_TOKENS] = step
            held[slot] += [step] * count
        else:
            del held[slot][rng.choice([0, rng.randint(0, len(held[slot]))]) :]
            cells.cut(slot, len(held[slot]))
            pages.cut(slot, len(held[slot]))
        for table, tokens in zip(pages.tables, held, strict=True):
            assert cache[table].ravel()[: len(tokens)].tolist() == tokens


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_in_their_shares(fields, shares):
    logits = np.array([*np.log([0.1, 0.4, 0.2, 0.3]), -np.inf], np.float32)
    picked = [pick(logits, Common(**fields), draw) for draw in np.arange(0, 1, 0.002)]
    assert np.bincount(picked, minlength=5) / 500 == pytest.approx([*shares, 0], abs=0.005)


def chosen(path, wanted=Kernels.AUTO, gpu_layers=None, **fields):
    said = []
    return choose_kernels(wanted, path, EngineSettings(**fields), gpu_layers, said.append), said


def test_auto_times_the_kernels_once_and_then_takes_the_quickest(tiny_gguf, own_cache):
    first, said = chosen(path := tiny_gguf())
    assert said == ["Timing the kernels on this model, which is done only once."]
    assert chosen(path) == (first, [])
    (file,) = own_cache.glob("choice-*.json")
    for quick, slow in (("llama", "openvino"), ("openvino", "llama")):
        paces = {
            quick: {"prompt_token_ms": 1, "answer_token_ms": 12},
            slow: {"prompt_token_ms": 2, "answer_token_ms": 10},
        }
        file.write_text(json.dumps({"version": 1, "paces": paces}))
        assert chosen(path)[0].kernels == quick


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"gpu_layers": 9}, "--gpu-layers"), ({"kv_type": KvType.Q8_0}, "--kv-precision")],
)
def test_what_only_llama_cpp_can_do_stays_there(tiny_gguf, fields, reason):
    choice, _ = chosen(path := tiny_gguf(), **fields)
    assert choice.kernels is Kernels.LLAMA and reason in choice.why
    with pytest.raises(InputError, match=reason):
        chosen(path, Kernels.OPENVINO, **fields)


def test_a_trial_of_kernels_stops_when_its_server_has_gone(demo_gguf):
    command = [sys.executable, "-m", "ttft.engine.kernel_trial", "openvino", demo_gguf, "1"]
    done = subprocess.run(command, input=b"", capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (1, b"", b"")


def test_damaged_repacked_weights_are_written_again(tiny_gguf, own_cache):
    before = logits_of(path := tiny_gguf(), Kernels.OPENVINO)
    (packed,) = own_cache.glob("*/*.gguf")
    (cut := packed.with_suffix(".cut")).write_bytes(packed.read_bytes()[:-1000])
    cut.replace(packed)
    assert np.array_equal(logits_of(path, Kernels.OPENVINO), before)


def test_a_prefix_on_disk_is_only_for_the_kernels_that_wrote_it(tiny_gguf, tmp_path):
    path, body, cached = tiny_gguf(), {"prompt": PROMPT, "max_tokens": 1}, []
    for kernels in ("llama", "openvino", "llama"):
        with served(path, "--cache-dir", tmp_path, kernels=kernels) as server:
            answer = httpx.post(f"{server.url}/completions", json=body).json()
        cached.append(answer["timings"]["cache_n"])
    assert cached == [0, 0, len(PROMPT) - 1]


def test_a_model_is_converted_and_run_with_no_llama_cpp_torch_or_telemetry(tmp_path):
    tiny_models.write_safetensors_model(tmp_path, "qwen3")
    script = f"""
import sys
sys.modules["llama_cpp"] = None
from ttft.engine.recipe import Recipe
from ttft.engine.settings import EngineSettings, Kernels
recipe = Recipe({str(tmp_path)!r}, None, None, Kernels.AUTO, EngineSettings(), {{}})
with recipe.running(print, print):
    assert not [name for name in sys.modules if "telemetry" in name or name == "torch"]
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Kernels: openvino" in done.stdout, done.stderr
