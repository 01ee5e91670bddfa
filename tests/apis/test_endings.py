"""An answer that the server broke off is a failure, in whichever API it says so."""

import json

import pytest

from ttft.apis.known import API_NAMES, api_named, api_of_body
from ttft.record.record import FailureKind, Record
from ttft.servers.tap import Tap

LAST_EVENTS = {
    "openai-chat": lambda reason: {"choices": [{"delta": {}, "finish_reason": reason}]},
    "openai-completions": lambda reason: {"choices": [{"text": "", "finish_reason": reason}]},
    "openai-responses": lambda reason: {
        "type": "response.incomplete",
        "response": {"status": "incomplete", "incomplete_details": {"reason": reason}},
    },
    "anthropic": lambda reason: {"type": "message_delta", "delta": {"stop_reason": reason}},
    "ollama": lambda reason: {"done": True, "done_reason": reason},
    "gemini": lambda reason: {"candidates": [{"finishReason": reason.upper()}]},
    "llama-completion": lambda reason: {"stop": True, "stop_type": reason},
    "sglang-generate": lambda reason: {"meta_info": {"finish_reason": {"type": reason}}},
}


def failure_of(api, data, is_stream):
    tap = Tap(api, is_stream)
    tap.on_headers(200, {}, 1)
    tap.feed(data.encode(), 2)
    tap.is_complete = True
    tap.fill(record := Record(id="1", due_at=0), float, keeps_gaps=True)
    return record.failure and record.failure.kind


@pytest.mark.parametrize("name", API_NAMES)
def test_only_a_broken_ending_is_a_failure(name):
    api = api_named(name)

    def ending_with(reason):
        events = map(json.dumps, [LAST_EVENTS[name](reason), {"type": "message_stop"}])
        frame = "{}\n" if api.is_json_lines else "data: {}\n\n"
        return failure_of(api, "".join(map(frame.format, events)), is_stream=True)

    for reason in ("abort", "error", "insufficient_system_resource", "malformed_function_call"):
        assert ending_with(reason) is FailureKind.STREAM_ERROR
    for reason in ("stop", "length", "max_output_tokens", "content_filter", "tool_calls"):
        assert ending_with(reason) is None


@pytest.mark.parametrize(
    ("name", "answer", "has_failed"),
    [
        ("openai-responses", {"status": "failed", "error": {"message": "No."}}, True),
        ("openai-responses", {"status": "cancelled"}, True),
        ("openai-responses", {"status": "completed", "error": None}, False),
        ("openai-chat", {"error": {"message": "No."}}, True),
        ("anthropic", {"stop_reason": "abort"}, True),
        ("anthropic", {"stop_reason": "end_turn"}, False),
    ],
)
def test_an_answer_in_one_piece_may_be_broken_too(name, answer, has_failed):
    assert bool(failure_of(api_named(name), json.dumps(answer), is_stream=False)) == has_failed


@pytest.mark.parametrize(
    ("body", "spoken", "name"),
    [
        ({"prompt": "a"}, "ollama", "openai-completions"),
        ({"prompt": "a", "n_predict": 1}, "openai-chat", "llama-completion"),
        ({"text": "a"}, "openai-chat", "sglang-generate"),
        ({"messages": [], "system": "a", "options": {}}, "anthropic", "ollama"),
        ({"messages": []}, "ollama", "ollama"),
        ({"messages": []}, "anthropic", "anthropic"),
        ({"messages": []}, "gemini", "openai-chat"),
        ({"messages": [{"role": "system"}]}, "anthropic", "openai-chat"),
    ],
)
def test_a_body_shows_its_api(body, spoken, name):
    assert api_of_body(body, api_named(spoken)).name == name


def test_an_answer_that_was_left_keeps_the_time_of_its_last_token():
    tap = Tap(api_named("ollama"), is_stream=True)
    tap.on_headers(200, {}, 1)
    for at_ns in (20, 30, 45):
        tap.feed(b'{"response": "a"}\n', at_ns)
    tap.fill(record := Record(id="1", due_at=0, waited_ms=5045), float, keeps_gaps=False)
    assert (record.hung_up, record.silence_ms) == (True, 5000)
