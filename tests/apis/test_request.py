import pytest

from ttft.apis.anthropic import ANTHROPIC
from ttft.apis.api import Dialect
from ttft.apis.known import APIS, output_limit
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import TextPrompt, merged
from ttft.apis.segments import prompt_text
from ttft.servers.known import SERVERS, UNKNOWN
from ttft.servers.llama_server import LLAMA_SERVER
from ttft.servers.ollama import OLLAMA
from ttft.servers.openai import OPENAI
from ttft.servers.prometheus import read_page

PROMPT = TextPrompt("question", 5, system="prefix", cache_key="key")


@pytest.mark.parametrize("server", [*SERVERS, UNKNOWN], ids=repr)
def test_ignore_eos_goes_only_to_servers_that_take_it(server):
    takes_it = server.name in ("llama-server", "vLLM", "SGLang", "ttft serve")
    assert ("ignore_eos" in server.dialect(OPENAI_CHAT, "m").body(PROMPT)) == takes_it


@pytest.mark.parametrize("api", APIS, ids=str)
def test_a_body_gives_back_its_prompt_and_its_limit(api):
    body = Dialect(api, "m").body(TextPrompt("c", 50, system="s", history=("a", "b")))
    assert prompt_text(body).split() == ["s", "a", "b", "c"]
    assert output_limit(body) == 50


def test_caching_is_asked_for_where_it_must_be():
    anthropic = Dialect(ANTHROPIC, "m").body(PROMPT)
    assert anthropic["system"][0]["cache_control"] == {"type": "ephemeral"}
    old, new = (OPENAI.dialect(OPENAI_CHAT, m).body(PROMPT) for m in ("gpt-4o", "gpt-5.6"))
    assert (old["prompt_cache_key"], old["max_completion_tokens"]) == ("key", 5)
    assert old["messages"][0]["content"] == "prefix"
    assert new["messages"][0]["content"][0]["prompt_cache_breakpoint"] == {"mode": "explicit"}


def test_nothing_overrides_a_servers_own_settings():
    assert OLLAMA.dialect(OLLAMA.own_api, "m").body(PROMPT)["options"] == {"num_predict": 5}
    assert "cache_prompt" not in LLAMA_SERVER.dialect(OPENAI_CHAT, "m").body(PROMPT)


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
