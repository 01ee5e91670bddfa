import json

import pytest

from ttft.errors import InputError
from ttft.runs.wrapped.wiring import Wiring

PROXY = "http://127.0.0.1:9"


@pytest.fixture
def wire(tmp_path, monkeypatch):
    (tmp_path / "project/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")

    def wire(command="app", upstream=None, files=None, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        environment = {"HOME": str(tmp_path), **variables}
        return Wiring(command.split(), environment, [upstream] if upstream else [])

    return wire


def moved(wiring):
    environment = wiring.launch(PROXY).environment
    return {name: url.removeprefix(PROXY) for name, url in environment.items() if PROXY in url}


def test_without_any_address_the_flag_is_named(wire):
    with pytest.raises(InputError, match="--upstream"):
        wire()
    with pytest.raises(InputError, match="OPENAI_BASE_URL is not a URL"):
        wire(OPENAI_BASE_URL="ftp://x")


@pytest.mark.parametrize(
    ("value", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":5000", "http://127.0.0.1:5000"),
        ("gpu", "http://gpu:11434"),
        ("[::1]", "http://[::1]:11434"),
        ("https://gpu/ollama", "https://gpu/ollama"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(wire, value, url):
    assert wire(OLLAMA_HOST=value).urls == [url]


@pytest.mark.parametrize("other", ["https://b.example", "https://a.example/anthropic", None])
def test_an_sdk_that_goes_elsewhere_keeps_its_key_to_itself(wire, other):
    variables = {"ANTHROPIC_BASE_URL": other} if other else {}
    wiring = wire(OPENAI_BASE_URL="https://a.example/openai/v1", **variables)
    assert moved(wiring) == {"OPENAI_BASE_URL": "/openai/v1", "OPENAI_API_BASE": "/openai/v1"}
    assert len(wiring.notices()) == len(variables)


def test_the_flag_chooses_among_the_servers_that_variables_name(wire):
    variables = {"OPENAI_BASE_URL": "https://a.example/v1", "OLLAMA_HOST": "127.0.0.1"}
    assert "OPENAI_BASE_URL" not in moved(wire(upstream="localhost:11434", **variables))
    assert "OPENAI_BASE_URL" in moved(wire(upstream="localhost:8080", **variables))


def test_a_provider_gets_no_other_providers_key(wire):
    keys = {"OPENAI_API_KEY": "one", "ANTHROPIC_API_KEY": "two"}
    names = moved(wire(upstream="https://api.anthropic.com", **keys))
    assert "ANTHROPIC_BASE_URL" in names
    assert "OPENAI_BASE_URL" not in names


CODEX_FILES = {
    ".codex/config.toml": 'model_provider = "a"\n[model_providers]\n'
    'a.base_url = "http://a:1/v1"\nb.base_url = "http://b:1/x/v2"\n',
    ".codex/work.config.toml": 'model_provider = "b"',
}


@pytest.mark.parametrize(
    "program",
    ["codex", "/opt/bin/codex", "npx -y @openai/codex@latest", "npx -p @openai/codex codex"],
)
def test_codex_is_given_its_providers_address(wire, program):
    wiring = wire(f"{program} exec hi", files=CODEX_FILES)
    assert wiring.urls == ["http://a:1/v1"]
    override = f'model_providers.a.base_url="{PROXY}/v1"'
    assert wiring.launch(PROXY).command == [*program.split(), "-c", override, "exec", "hi"]


@pytest.mark.parametrize("choice", ["-p work", "exec -c model_provider=b"])
def test_codex_follows_profiles_and_overrides(wire, choice):
    command = wire(f"codex {choice}", files=CODEX_FILES).launch(PROXY).command
    assert f'model_providers.b.base_url="{PROXY}/x/v2"' in command


def test_codex_sends_its_login_to_no_other_host(wire):
    assert 'model_provider="ttft"' in wire("codex", "localhost:1").launch(PROXY).command


def test_a_clients_name_among_arguments_is_no_client(wire):
    assert wire("echo codex", "localhost:1").client is None


def test_opencode_moves_only_the_provider_that_is_the_upstream(wire):
    config = """{ // Mine.
      "model": "b/m",
      "provider": {"a": {"options": {"baseURL": "http://a:1/v1"}},
                   "b": {"options": {"baseURL": "{env:B}/v1",},}},
    }"""
    files = {"project/opencode.jsonc": config}
    wiring = wire("opencode", files=files, B="http://b:1", OPENCODE_CONFIG_CONTENT='{"theme": "x"}')
    assert wiring.urls == ["http://b:1/v1"]
    assert json.loads(wiring.launch(PROXY).environment["OPENCODE_CONFIG_CONTENT"]) == {
        "theme": "x",
        "provider": {"b": {"options": {"baseURL": f"{PROXY}/v1"}}},
    }


@pytest.mark.parametrize(
    ("name", "text", "added"),
    [
        (".aider.conf.yml", "openai-api-base: http://a:1/v1", f"--openai-api-base {PROXY}/v1"),
        ("project/.env", 'OLLAMA_API_BASE="http://a:1"', f"--set-env OLLAMA_API_BASE={PROXY}"),
    ],
)
def test_aiders_files_are_outranked(wire, name, text, added):
    assert wire("aider", files={name: text}).launch(PROXY).command == ["aider", *added.split()]


def test_another_server_in_aiders_dotenv_is_left_alone(wire):
    files = {"project/.env": "OPENAI_API_BASE=https://a.example/v1"}
    wiring = wire("aider", "localhost:11434", files, OLLAMA_API_BASE="http://localhost:11434")
    assert wiring.launch(PROXY).command == ["aider"]
    assert "OPENAI_BASE_URL" not in moved(wiring)


def test_qwen_codes_flag_is_replaced(wire):
    wiring = wire("qwen --openai-base-url=http://a:1/v1")
    assert wiring.launch(PROXY).command == ["qwen", f"--openai-base-url={PROXY}/v1"]


@pytest.mark.parametrize("text", ["[", "[]", '{"provider": 1, "model": {}}', "model_provider = 1"])
@pytest.mark.parametrize("client", ["codex", "opencode", "qwen", "aider"])
def test_a_broken_config_is_the_clients_own_affair(wire, client, text):
    names = (".codex/config.toml", "project/opencode.json", ".qwen/settings.json", ".env")
    wiring = wire(client, "localhost:1", files=dict.fromkeys(names, text))
    assert wiring.launch(PROXY).command[0] == client
