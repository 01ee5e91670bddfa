"""Commands, arguments and flags, as `--help` shows them, and the values that flags take."""

import re

import pytest

from tests.released.pins import PROFILE, records
from tests.support.scripted import scripted

COMMANDS = [
    "doctor", "diagnose", "lint", "bench", "report", "compare", "export",
    "estimate", "simulate", "tune", "proxy", "serve", "pull",
]  # fmt: skip
GGUF_TYPES = "f16 q8_0 q6_k q5_k_m q4_k_m q4_0"
ENGINES = "vllm sglang tensorrt-llm nim llama.cpp ollama ttft"
CHOICES = {
    "--api": "openai-chat openai-completions openai-responses anthropic gemini ollama",
    "--arrivals": "constant poisson gamma",
    "--by": "region model request_type tool",
    "--engine": ENGINES,
    "--kv-precision": "f16 q8_0 q4_0",
    "--percentile": "p50 p95 p99",
    "--policy": "first-token prefill-first decode-first fcfs",
    "--precision": f"bf16 fp16 fp8 int8 int4 mxfp4 {GGUF_TYPES}",
    "--provider": "openai anthropic gemini vllm sglang llama-server ollama ttft",
    "--quantize": GGUF_TYPES,
    "--routing": "first-token round-robin",
    "--sweep": "rate concurrency input-tokens",
    "--to": "jsonl csv parquet",
    "--transport": "http1 http2 websocket",
}
ESTIMATE = ["estimate", "--model", "llama-3.1-8b", "--hardware", "H100-SXM"]
SIMULATE = ["simulate", "--profile", PROFILE, "--requests", 3, "--output-tokens", 2]


def arguments_in(help_text):
    usage = help_text.partition("\n\n")[0].partition("[OPTIONS]")[2]
    arguments = {}
    for position, word in enumerate(usage.split()):
        traits = {word.strip("[]{}.")}
        if word.startswith("["):
            traits.add("optional")
        if word.endswith("..."):
            traits.add("repeats")
        arguments[f"argument {position + 1}"] = traits
    return arguments


def flags_in(help_text):
    flags = {}
    for entry in re.split(r"\n  (?=-)", help_text.partition("\nOptions:")[2])[1:]:
        heading = re.split(r"\s{2,}|\n", entry)[0]
        text = " ".join(re.sub(r"(?<=\w)-\n\s+", "-", entry).split())
        spellings = re.findall(r"(?:^|, | / )(--?[\w-]+)", heading)
        traits = {"switch" if heading.endswith(spellings[-1]) else "takes a value"}
        if "required]" not in text:
            traits.add("optional")
        if "Repeatable" in text:
            traits.add("repeats")
        traits.update(f"reads {name}" for name in re.findall(r"env var: (\w+)", text))
        for default in re.findall(r"[Dd]efault: ([\w.-]+?)(?:\.0)?(?:[],;]|\.(?: |$))", text):
            traits.add(f"default {default}")
        words = re.findall(r"\w+(?:[.-]\w+)*", text)
        for spelling in spellings:
            choices = {f"takes {c}" for c in CHOICES.get(spelling, "").split() if c in words}
            flags[spelling] = traits | choices
    return flags


@pytest.mark.parametrize("command", COMMANDS)
def test_arguments_and_flags(cli, assert_kept, command):
    shown = cli(command, "--help")
    assert shown.status == 0
    assert_kept(arguments_in(shown.out) | flags_in(shown.out))


def test_the_top_level_lists_the_commands_and_tells_the_version(cli):
    assert set(COMMANDS) <= set(re.findall(r"^  (\w+) ", cli("-h").out, re.MULTILINE))
    assert re.fullmatch(r"ttft \d+\.\d+\S*\n", cli("--version").out)


@pytest.mark.parametrize(
    ("flag", "command"),
    [
        ("--arrivals", [*SIMULATE, "--rate", 2]),
        ("--by", ["diagnose", records("sdk")]),
        ("--engine", ESTIMATE),
        ("--kv-precision", ESTIMATE),
        ("--percentile", ["diagnose", records("serve")]),
        ("--policy", [*SIMULATE, "--engine", "ttft"]),
        ("--precision", ESTIMATE),
        ("--provider", ["lint", records("proxy")]),
        ("--routing", [*SIMULATE, "--replicas", 2]),
    ],
)
def test_each_choice_is_taken_and_another_is_refused(cli, flag, command):
    for choice in CHOICES[flag].split():
        outcome = cli(*command, flag, choice, "--json")
        assert outcome.status == 0, outcome.words
    assert cli(*command, flag, "no-such-choice").status == 2


@pytest.mark.parametrize(
    ("api", "path"),
    [
        ("openai-chat", "/v1/chat/completions"),
        ("openai-completions", "/v1/completions"),
        ("openai-responses", "/v1/responses"),
        ("anthropic", "/v1/messages"),
        ("gemini", "/v1beta/models/tides:streamGenerateContent?alt=sse"),
        ("ollama", "/api/chat"),
    ],
)
def test_each_api_is_asked_at_its_own_path(cli, api, path):
    with scripted({}) as (url, seen):
        cli("bench", url, "--api", api, "--model", "tides", "--requests", 1, "--warmup", 0)
    assert path in [request.path for request in seen if request.method == "POST"]
