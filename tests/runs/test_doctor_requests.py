"""What the doctor sends: adapting to refusals, and remaking the user's own requests."""

import json
from pathlib import Path

import pytest

from tests.support.scripted import chat_stream, models, posted, scripted
from ttft.apis.adapting import adapted
from ttft.apis.api import Dialect
from ttft.apis.known import api_named, api_of_body, output_limit
from ttft.apis.refusal import status_failure
from ttft.apis.request import TextPrompt
from ttft.apis.segments import prompt_text
from ttft.inputs.records import read_run
from ttft.inputs.reference import read_own_requests
from ttft.workload.own import capped, freshened, with_lower_efforts

CHAT = api_named("openai-chat")
PROMPT = TextPrompt("Why?", 1, "Be brief.")


def body_after(error):
    dialect = Dialect(CHAT, "m", takes_ignore_eos=True)
    failure = status_failure(400, {}, json.dumps({"error": error}).encode(), "/v1")
    dialect = adapted(dialect, dialect.body(PROMPT), failure)
    return dialect and dialect.body(PROMPT)


@pytest.mark.parametrize(
    ("message", "tokens"),
    [
        ("Invalid 'max_tokens': below minimum value. Expected a value >= 24, but got 1.", 24),
        ("max_completion_tokens must be at least 1,024", 1024),
        ("max_tokens must be greater than 2", 3),
        ("max_tokens: the valid range is [10, 8192]", 10),
        ("Could not finish the message because max_tokens was reached.", 16),
    ],
)
def test_a_floor_on_the_output_is_met(message, tokens):
    assert output_limit(body_after({"message": message})) == tokens


@pytest.mark.parametrize(
    ("error", "field"),
    [
        ({"message": "Unknown parameter: 'ignore_eos'."}, "ignore_eos"),
        ({"message": "Unsupported value.", "param": "stream_options"}, "stream_options"),
        ({"detail": [{"msg": "Not permitted", "loc": ["body", "ignore_eos"]}]}, "ignore_eos"),
        ({"message": "Unsupported parameter.", "param": "max_tokens"}, "max_tokens"),
    ],
)
def test_a_refused_field_is_dropped_but_never_the_cap(error, field):
    body = body_after(error)
    assert field not in body and output_limit(body) == 1


def test_a_refused_system_role_joins_the_first_turn():
    body = body_after({"message": "'messages[0].role' does not support 'system' with this model."})
    assert [message["role"] for message in body["messages"]] == ["user"]


def test_a_refusal_that_names_nothing_is_final():
    assert body_after({"message": "Bad messages for this model."}) is None


def test_bench_meets_a_reasoning_models_demands(cli):
    def answer(request):
        if "max_tokens" in request.body:
            return 400, {}, {"error": "Use 'max_completion_tokens' instead of 'max_tokens'."}
        if request.body["max_completion_tokens"] < 50:
            return 400, {}, {"error": "The model's output limit was reached."}
        return chat_stream()

    with scripted({"/v1/models": models("m"), "/v1/chat/completions": answer}) as (url, seen):
        result = cli("bench", url, "--requests", 3, "--output-tokens", 1, "--json").json
    assert result["failed"] == 0 and posted(seen)[-1]["max_completion_tokens"] >= 50


def read(tmp_path, lines):
    path = tmp_path / "like.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    return read_own_requests(path)


SHARED = "Mind the tide. " * 40
SHAPES = {
    "openai-chat": lambda text: {"messages": [{"role": "user", "content": SHARED + text}]},
    "anthropic": lambda text: {"system": SHARED, "messages": [{"role": "user", "content": text}]},
    "openai-responses": lambda text: {"instructions": SHARED, "input": text},
    "ollama": lambda text: {"messages": [{"content": SHARED + text}], "options": {"seed": 1}},
    "gemini": lambda text: {"contents": [{"parts": [{"text": SHARED}, {"text": text}]}]},
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_body_is_capped_and_is_fresh_only_where_the_users_differ(tmp_path, name):
    (specimen,) = read(tmp_path, [SHAPES[name](f"{n} ships") for n in range(3)]).specimens
    api = api_of_body(specimen.body, spoken=CHAT)
    body = capped(freshened(specimen.body, specimen, "FRESH"), Dialect(api, "m"), 16)
    before, _, after = prompt_text(body).partition("FRESH")
    assert (api.name, output_limit(body)) == (name, 16)
    assert before.strip() == SHARED.strip() and after.endswith(" ships")


def test_a_text_file_is_one_prompt(tmp_path):
    (tmp_path / "prompt.md").write_text("# Tides\n\n[Note] " + SHARED)
    own = read_own_requests(tmp_path / "prompt.md")
    assert prompt_text(own.specimens[0].body).startswith("# Tides\n\n[Note] Mind")
    assert own.reference.shared_tokens == 0


def test_records_without_prompts_give_lengths_and_a_hint(tmp_path):
    record = {"type": "request", "version": 1, "id": "a", "due_at": 1, "input_tokens": 900}
    record |= {"cached_tokens": 600, "output_tokens": 35, "traits": {"features": ["schema"]}}
    own = read(tmp_path, [record] * 3)
    assert (own.reference.input_tokens, own.reference.shared_tokens) == (900, 600)
    assert (own.reference.output_tokens, own.specimens) == (35, [])
    assert "--keep-prompts" in own.warnings[0] and "schema" in own.warnings[0]


@pytest.mark.parametrize(
    ("body", "lower"),
    [
        ({"reasoning_effort": "low"}, [{"reasoning_effort": e} for e in ("none", "minimal")]),
        ({"reasoning": {"effort": "minimal", "x": 1}}, [{"reasoning": {"effort": "none", "x": 1}}]),
        ({"think": True}, None),
    ],
)
def test_an_effort_is_lowered_rather_than_left_to_the_default(body, lower):
    assert with_lower_efforts(body) == lower


def test_the_least_effort_that_the_server_takes_is_tried(cli, tmp_path):
    def answer(request):
        if request.body.get("reasoning_effort") == "none":
            return 400, {}, {"error": {"message": "'reasoning_effort' does not support 'none'"}}
        return chat_stream()

    body = {"messages": [{"role": "user", "content": "Mind the gap."}], "reasoning_effort": "high"}
    (tmp_path / "own.jsonl").write_text(json.dumps(body))
    with scripted({"/v1/models": models("m"), "/v1/chat/completions": answer}) as (url, seen):
        result = cli("doctor", url, "--json", "--like", tmp_path / "own.jsonl", "--budget", 3).json
    efforts = {each.get("reasoning_effort") for each in posted(seen) if "Mind" in prompt_text(each)}
    assert efforts == {"high", "none", "minimal"}
    assert not any("failed" in warning for warning in result["warnings"])


def test_the_engines_own_time_is_read_from_its_metrics(cli):
    def metrics(_):
        count = len(posted(seen))
        lines = ["vllm:num_requests_running 0"]
        for part, each_s in (("queue", 0.001), ("prefill", 0.004)):
            name = f"vllm:request_{part}_time_seconds"
            lines += [f"{name}_sum {count * each_s}", f"{name}_count {count}"]
        return 200, {}, "\n".join(lines).encode()

    routes = {"/v1/models": models("m", owned_by="vllm"), "/v1/chat/completions": chat_stream()}
    with scripted({**routes, "/metrics": metrics}) as (url, seen):
        files = cli("doctor", url, "--json", "--budget", 3).json["files"]
    assert read_run(Path(files["records"])).info.examination.engine_ms == pytest.approx(5)
