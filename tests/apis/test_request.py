import pytest

from ttft.apis.api import Api
from ttft.apis.request import Dialect, Prompt, merged
from ttft.record.run import ServerKind
from ttft.servers.prometheus import read_page

PROMPT = Prompt("question", 5, system="prefix", cache_key="key")


@pytest.mark.parametrize("server", ServerKind)
def test_ignore_eos_goes_only_to_servers_that_take_it(server):
    takes_it = server.value in ("llama-server", "vLLM", "SGLang", "ttft serve")
    assert ("ignore_eos" in Dialect(Api.OPENAI_CHAT, "m", server).body(PROMPT)) == takes_it


def test_caching_is_asked_for_where_it_must_be():
    anthropic = Dialect(Api.ANTHROPIC, "m").body(PROMPT)
    assert anthropic["system"][0]["cache_control"] == {"type": "ephemeral"}
    old, new = (
        Dialect(Api.OPENAI_CHAT, m, ServerKind.OPENAI).body(PROMPT) for m in ("gpt-4o", "gpt-5.6")
    )
    assert (old["prompt_cache_key"], old["max_completion_tokens"]) == ("key", 5)
    assert old["messages"][0]["content"] == "prefix"
    assert new["messages"][0]["content"][0]["prompt_cache_breakpoint"] == {"mode": "explicit"}


def test_nothing_overrides_a_servers_own_settings():
    assert Dialect(Api.OLLAMA, "m", ServerKind.OLLAMA).body(PROMPT)["options"] == {"num_predict": 5}
    assert "cache_prompt" not in Dialect(Api.OPENAI_CHAT, "m", ServerKind.LLAMA_SERVER).body(PROMPT)


def test_extra_body_merges_and_removes():
    assert merged({"a": {"b": 1}, "c": 2}, {"a": {"d": 3}, "c": None}) == {"a": {"b": 1, "d": 3}}


def test_prometheus_series_are_summed_over_labels():
    page = (
        b"# HELP vllm:num_requests_waiting Waiting\n"
        b'vllm:num_requests_waiting{engine="0",model="a} 9"} 2.0\n'
        b'vllm:num_requests_waiting{engine="1"} 3e0 1700000000\n'
        b'vllm:num_requests_waiting_by_reason{reason="x"} 50\n'
        b"llamacpp:requests_processing 4\nsglang:cached_tokens_total NaN\n"
    )
    assert read_page(page) == {"waiting": 5, "running": 4}
