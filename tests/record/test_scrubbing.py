import pytest

from ttft.record.scrubbing import is_secret, keepable_body, redacted, secrets_sent

SCHEMA = {"properties": {"api_key": {"type": "string"}}, "required": ["api_key"]}
HARMLESS = {
    "model": "m",
    "max_tokens": 5,
    "prompt_cache_key": "tenant-1",
    "messages": [{"role": "user", "content": [{"type": "tool_use", "input": {"key": "Enter"}}]}],
    "tools": [{"name": "log_in", "input_schema": SCHEMA}],
}


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ({"api_key": "S", "extra_headers": {"X-Own": "S"}}, {}),
        ({"aws_secret_access_key": "S", "aws_access_key_id": "S", "aws_session_token": "S"}, {}),
        ({"vertex_credentials": {"private_key": "S"}, "azureAdToken": "S"}, {}),
        (
            {"data_sources": [{"parameters": {"index": "i", "authentication": {"key": "S"}}}]},
            {"data_sources": [{"parameters": {"index": "i"}}]},
        ),
        (
            {"mcp_servers": [{"url": "https://me:S@h/p?v=1&token=S", "authorization_token": "S"}]},
            {"mcp_servers": [{"url": "https://h/p?v=1"}]},
        ),
        (
            {"metadata": {"a": "sk-made-up-0abcdef", "b": "sk-learn"}},
            {"metadata": {"b": "sk-learn"}},
        ),
    ],
)
def test_a_body_loses_its_credentials_and_nothing_else(sent, kept):
    assert keepable_body(HARMLESS | sent) == HARMLESS | kept


def test_names_that_only_resemble_a_secret_are_not_one():
    names = ["author", "tokenizer", "input_tokens", "keyword", "design", "monkey", "eos_token"]
    assert [name for name in names if is_secret(name, "text")] == []


def test_a_tables_keys_and_addresses_do_not_become_tags(tmp_path, rows):
    lines = [
        f"{100 + n},pro,u{n % 3}@corp.example,t{n % 3},10.0.0.{n % 3},sk-made-up-{n % 3}abcdef\n"
        for n in range(40)
    ]
    heading = "ttft_ms,plan,user_email,token,client_ip,caller\n"
    (tmp_path / "calls.csv").write_text(heading + "".join(lines))
    assert [name for name in rows("calls.csv")[0] if name.startswith("tag:")] == ["tag:plan"]


def test_a_key_in_a_string_of_json_is_left_out():
    body = {"metadata": {"config": '{"api_key": "abc", "mode": "fast"}', "note": '{"a": 1}'}}
    assert keepable_body(body) == {"metadata": {"config": '{"mode":"fast"}', "note": '{"a": 1}'}}


def test_a_servers_echo_loses_every_secret_that_was_sent():
    secrets = secrets_sent(
        {"x-auth": "Basic header1", "x-team": "a-long-opaque-value", "x-region": "europe"},
        "code=query%2Bone&api-version=2024-10-21",
        {"data_sources": [{"parameters": {"key": "nested1", "index": "manuals"}}]},
    )
    echo = "header1 a-long-opaque-value query+one query%2Bone nested1 europe 2024-10-21 manuals"
    assert redacted(echo, secrets) == "[redacted] " * 5 + "europe 2024-10-21 manuals"
