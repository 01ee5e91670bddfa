import pytest

from ttft.apis.ollama import OLLAMA
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.record.record import ServerTimings
from ttft.servers import known
from ttft.servers.remedy import Lever, in_words


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("llama.cpp", "llama-server"),
        ("VLLM", "vLLM"),
        ("ttft", "ttft serve"),
        ("hosted api", "hosted API"),
        ("nonsense", "unrecognised server"),
        (None, "unrecognised server"),
    ],
)
def test_any_spelling_finds_a_server(spelling, name):
    assert known.server_named(spelling).name == name


@pytest.mark.parametrize(
    ("host", "variables"),
    [
        ("eu.api.openai.com:443", ("OPENAI_API_KEY",)),
        ("mine.openai.azure.com", ("AZURE_OPENAI_API_KEY",)),
        ("api.openai.com.example.org", None),
        ("localhost", None),
    ],
)
def test_a_providers_key_belongs_to_its_hosts_alone(host, variables):
    server = known.server_at(host)
    assert (server and server.key_variables) == variables


@pytest.mark.parametrize(
    ("signs", "name"),
    [
        ({"host": "box:11434"}, "Ollama"),
        ({"api": OLLAMA}, "Ollama"),
        ({"host": "ollama.com", "api": OLLAMA}, "hosted API"),
        ({"server_header": "llama.cpp"}, "llama-server"),
        ({"timings": ServerTimings(queue_ms=0)}, "vLLM"),
        ({"timings": ServerTimings(queue_ms=0, tokenize_ms=0)}, "ttft serve"),
        ({"server_header": "nginx/1.27"}, None),
    ],
)
def test_one_answer_gives_a_server_away(signs, name):
    server = known.server_of_answer(**{"host": "box:80", "api": OPENAI_CHAT} | signs)
    assert (server and server.name) == name


def test_a_hosted_model_names_its_provider():
    assert known.server_of_model("anthropic/Claude-x").name == "Anthropic"
    assert known.server_of_model("gpt-oss-20b") is None


def test_remedies_are_the_servers_own():
    slots = known.server_named("ollama").remedies(Lever.SLOTS, 4, model="llama3.2")
    assert in_words(slots) == "Start Ollama with OLLAMA_NUM_PARALLEL=4."
    gateway = known.gateway_named("openresty/1.25")
    assert "proxy_buffering off" in in_words(gateway.remedies(Lever.STREAM_THROUGH))
    assert known.UNKNOWN.remedies(Lever.SLOTS, 4) == []
