"""Facts about others' servers. No host is contacted: paths and proxies are checked as values."""

from datetime import UTC, datetime

import pytest

from ttft.apis.anthropic import ANTHROPIC
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import TextPrompt
from ttft.errors import InputError
from ttft.net.address import Address
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.record.run import ServerFacts
from ttft.servers import known, prometheus
from ttft.servers.remedy import Flags, Lever, in_words

CHAT = "/chat/completions"
DEPLOYMENT = "/openai/deployments/mine"


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("r.openai.azure.com", f"/openai/v1{CHAT}"),
        ("https://r.services.ai.azure.com/", f"/openai/v1{CHAT}"),
        ("https://r.cognitiveservices.azure.com/openai/v1/", f"/openai/v1{CHAT}"),
        (f"r.openai.azure.com{DEPLOYMENT}?api-version=9", f"{DEPLOYMENT}{CHAT}?api-version=9"),
        (f"r.openai.azure.com{DEPLOYMENT}", f"{DEPLOYMENT}{CHAT}?api-version=2024-10-21"),
        (f"localhost:9{DEPLOYMENT}{CHAT}", f"{DEPLOYMENT}{CHAT}"),
        ("openrouter.ai", f"/api/v1{CHAT}"),
        ("openrouter.ai/api", f"/api/v1{CHAT}"),
        ("api.groq.com/v1", f"/openai/v1{CHAT}"),
        ("api.fireworks.ai", f"/inference/v1{CHAT}"),
        ("api.deepseek.com/chat/completions", CHAT),
        ("api.openai.com", f"/v1{CHAT}"),
    ],
)
def test_a_url_gets_its_providers_path(url, path):
    assert Address.parse(url).generation_path(OPENAI_CHAT, "m") == path


def test_azure_names_the_model_in_a_deployment_and_has_claude_apart():
    assert Address.parse(f"r.openai.azure.com{DEPLOYMENT}{CHAT}").model == "mine"
    foundry = Address.parse("r.services.ai.azure.com")
    assert foundry.generation_path(ANTHROPIC, "m") == "/anthropic/v1/messages"


@pytest.mark.parametrize(
    ("environ", "port"),
    [
        ({"ALL_PROXY": "127.0.0.1:1"}, 1),
        ({"all_proxy": "http://127.0.0.1:1", "HTTPS_PROXY": "127.0.0.1:2"}, 2),
        ({"ALL_PROXY": "127.0.0.1:1", "HTTP_PROXY": "127.0.0.1:2"}, 1),
        ({"ALL_PROXY": "socks5://127.0.0.1:1", "NO_PROXY": ".example"}, None),
    ],
)
def test_all_proxy_is_the_last_resort(environ, port):
    proxy = Endpoint(EndpointOptions("https://llm.example"), environ).proxy
    assert (proxy and proxy.port) == port


def test_a_socks_proxy_is_not_silently_bypassed():
    with pytest.raises(InputError, match="ALL_PROXY must be"):
        Endpoint(EndpointOptions("https://llm.example"), {"ALL_PROXY": "socks5://127.0.0.1:1"})


@pytest.mark.parametrize(
    ("host", "model", "marker"),
    [
        ("api.openai.com", "gpt-5.6", "prompt_cache_breakpoint"),
        ("r.openai.azure.com", "gpt-6-sol", "prompt_cache_breakpoint"),
        ("r.openai.azure.com", "gpt-35-turbo", None),
        ("openrouter.ai", "openai/gpt-5.6", "prompt_cache_breakpoint"),
        ("openrouter.ai", "anthropic/claude-sonnet-5", "cache_control"),
        ("api.groq.com", "openai/gpt-oss-20b", None),
    ],
)
def test_a_breakpoint_goes_wherever_the_model_needs_one(host, model, marker):
    dialect = known.server_at(host).dialect(OPENAI_CHAT, model)
    body = dialect.body(TextPrompt("Hi", max_tokens=1, system="Rules", cache_key="k"))
    content = body["messages"][0]["content"]
    assert marker in content[0] if marker else content == "Rules"


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ("claude-3-5-haiku-20241022", 2048),
        ("claude-haiku-4-5-20251001", 4096),
        ("anthropic/claude-opus-4.6", 4096),
        ("claude-opus-4-20250514", 1024),
        ("us.anthropic.claude-opus-4-7-v1:0", 2048),
        ("claude-sonnet-5", 1024),
        ("claude-sonnet-5-5", 512),
        ("claude-fable-5-1", 512),
    ],
)
def test_anthropics_minimum_goes_by_model(model, tokens):
    assert known.server_named("anthropic").cache_rules(model, {}).min_tokens == tokens


@pytest.mark.parametrize(
    ("model", "asked", "retention_s"),
    [
        ("gpt-5.5", None, 86_400),
        ("gpt-5.1", None, 86_400),
        ("gpt-5.1", "in_memory", 300),
        ("gpt-4o", None, 300),
    ],
)
def test_openais_retention_goes_by_model(model, asked, retention_s):
    rules = known.server_named("openai").cache_rules(model, {"prompt_cache_retention": asked})
    assert rules.retention_s == retention_s


def test_sglangs_total_is_not_added_to_its_parts():
    page = b"""sglang:num_queue_reqs{dp_rank="0",priority=""} 5
sglang:num_queue_reqs{dp_rank="0",priority="1"} 5
sglang:num_queue_reqs{dp_rank="1",priority=""} 2
sglang:prompt_tokens_total{priority=""} 10
sglang:prompt_tokens_total{priority="1"} 20
"""
    assert prometheus.read_page(page) == {"waiting": 7, "prompt_tokens": 30}


def advice(server, lever, amount=None, model="", **facts):
    return in_words(known.server_named(server).remedies(lever, amount, ServerFacts(**facts), model))


@pytest.mark.parametrize(
    ("server", "model", "switch"),
    [
        ("anthropic", "claude-sonnet-4-6", '"thinking": {"type": "disabled"}'),
        ("anthropic", "claude-opus-5-5", '"output_config": {"effort": "low"}'),
        ("openai", "gpt-5", '"reasoning_effort": "minimal"'),
        ("openai", "gpt-5.5", '"reasoning_effort": "none"'),
        ("gemini", "gemini-3.5-flash", "thinkingLevel"),
        ("ollama", "gpt-oss:20b", '"think": "low"'),
        ("vllm", "Qwen/Qwen3-8B", '"enable_thinking": false'),
        ("sglang", "deepseek-ai/DeepSeek-R1", "can't stop thinking"),
    ],
)
def test_the_thinking_switch_goes_by_model(server, model, switch):
    assert switch in advice(server, Lever.THINKING_OFF, model=model)


def test_no_advice_is_set_already_or_would_be_ignored():
    assert "NUM_PARALLEL" not in advice("ollama", Lever.SLOTS, 4, architecture="qwen35moe")
    assert "NUM_PARALLEL" not in advice("ollama", Lever.CACHE_CAPACITY, model="qwen3.5:9b")
    assert "KEEP_ALIVE" not in advice("ollama", Lever.KEEP_LOADED, stays_loaded=True)
    assert "GPU" not in advice("ollama", Lever.FASTER_PREFILL, gpu_share=0.0)
    assert "-np" not in advice("llama-server", Lever.SLOTS, 4, slots=8)
    assert "LENGTH=8192" in advice("ollama", Lever.CONTEXT, 16_384, model_context_tokens=8192)
    at_limit = {"context_tokens": 8192, "model_context_tokens": 8192}
    assert "-c " not in advice("llama-server", Lever.CONTEXT, 16_384, **at_limit)
    (slots,) = known.server_named("vllm").remedies(Lever.SLOTS, 8)
    assert isinstance(slots, Flags) and (slots.add, slots.drop) == ((), ("--max-num-seqs",))
    assert not any(known.UNKNOWN.remedies(lever, 4) for lever in Lever)


def test_ollamas_list_of_loaded_models_tells_what_advice_needs():
    entry = {"name": "m:latest", "details": {"family": "lfm2"}, "expires_at": "2319-01-01T00:00Z"}
    facts = ServerFacts()
    known.server_named("ollama").read_settings({"models": [entry]}, "m", datetime.now(UTC), facts)
    assert (facts.architecture, facts.stays_loaded, facts.unloads_after_s) == ("lfm2", True, None)
