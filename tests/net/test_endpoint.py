"""URLs, keys and detection. Hosted endpoints are only described here, never contacted."""

import pytest

from tests.support.scripted import chat_stream, models, posted, scripted
from ttft.apis.known import api_named
from ttft.errors import InputError
from ttft.net.address import Address
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.runs.doctor.examine import choose_caps

KEYS = {
    "OPENAI_API_KEY": "openai-key",
    "ANTHROPIC_API_KEY": "claude-key",
    "GEMINI_API_KEY": "gemini-key",
}


@pytest.mark.parametrize(
    ("url", "api", "path"),
    [
        ("localhost:8080", "openai-chat", "/v1/chat/completions"),
        ("http://h/v1/", "anthropic", "/v1/messages"),
        ("http://h/llm", "openai-responses", "/llm/v1/responses"),
        ("http://h/v1", "ollama", "/api/chat"),
        ("http://h/v1beta/openai", "openai-chat", "/v1beta/openai/chat/completions"),
        (
            "http://h/x/chat/completions?api-version=1",
            "openai-chat",
            "/x/chat/completions?api-version=1",
        ),
        ("http://[::1]:1", "gemini", "/v1beta/models/a%2Fb:streamGenerateContent?alt=sse"),
    ],
)
def test_urls_may_be_bare_versioned_or_whole(url, api, path):
    assert Address.parse(url).generation_path(api_named(api), "a/b") == path


@pytest.mark.parametrize("url", ["", "ftp://h", "http://h:port", "http://a b", "http://[::1"])
def test_bad_urls_are_refused(url):
    with pytest.raises(InputError, match="not a URL"):
        Address.parse(url)


@pytest.mark.parametrize(
    ("url", "api", "sent"),
    [
        ("https://api.openai.com", "openai-chat", {"authorization": "Bearer openai-key"}),
        ("api.anthropic.com", "anthropic", {"x-api-key": "claude-key"}),
        ("https://generativelanguage.googleapis.com", "gemini", {"x-goog-api-key": "gemini-key"}),
        ("http://api.openai.com", "openai-chat", {}),
        ("https://api.openai.com.example.org", "openai-chat", {}),
        ("http://localhost:8000", "anthropic", {}),
    ],
)
def test_a_providers_key_goes_only_to_its_host(url, api, sent):
    headers = Endpoint(EndpointOptions(url), KEYS).headers(api_named(api))
    assert {name: value for name, value in headers.items() if value.endswith("-key")} == sent


def test_a_header_cannot_smuggle_another():
    with pytest.raises(InputError, match="one line"):
        Endpoint(EndpointOptions("localhost:1", headers=("A: b\r\nC: d",)), {})


def test_caps_off_loopback():
    remote, local = (Endpoint(EndpointOptions(url), {}) for url in ("example.org", "localhost:1"))
    caps = choose_caps(remote, 1, None, None)
    assert (caps.in_flight, caps.total_tokens) == (4, 100_000)
    assert choose_caps(remote, 8, None, None).in_flight == 8
    assert choose_caps(local, 1, None, None).total_tokens is None


def test_several_models_need_a_choice(cli):
    with scripted({"/v1/models": models("a", "b")}) as (url, seen):
        done = cli("doctor", url)
    assert done.status == 2 and "--model: a, b" in done.err
    assert not posted(seen)


def test_the_one_loaded_model_is_chosen(cli):
    routes = {
        "/v1/models": models("a:latest", "b:latest"),
        "/api/version": (200, {}, {"version": "0.24.0"}),
        "/api/ps": (200, {}, {"models": [{"name": "b:latest"}]}),
        "/v1/chat/completions": chat_stream(),
    }
    with scripted(routes) as (url, _):
        assert cli("bench", f"{url}/v1", "--requests", 1, "--json").json["model"] == "b:latest"
