"""A finding offers a mend only where that would cure it."""

import json
import shlex
from itertools import pairwise

import msgspec
import pytest

from tests.diagnose.test_field import path_of
from tests.proxy.test_mending import RULES, bodies
from tests.support.chats import tool
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.known import api_named
from ttft.inputs.records import read_run
from ttft.record.record import Mending, Record
from ttft.servers.describing import describe

OFFERS = {
    "healthy-llama+tool-order": "order",
    "healthy-llama+nonce": "changing-text",
    "healthy-ollama+clock": "changing-text",
    "aider-conversation": "changing-text",
    "ollama-reload+num-ctx": "steady-options",
    "healthy-ollama+titles": "side-requests",
    "llama-titles": "side-requests",
    "thinking-dropped+conversation": "warm-ahead",
    "healthy-llama+pruning": None,
    "healthy-llama+sliding": None,
    "healthy-llama+moving-document": None,
    "silent+memories": None,  # A message comes and goes.
    "healthy-llama+two": None,  # Another conversation evicts it.
    "expire+pauses": None,
    "ollama-reload+swap": None,
    "hybrid+mixedh": None,
}


def offers(result):
    return [r for each in result["findings"] for r in each["remedies"] if r["kind"] == "mend"]


@pytest.fixture
def diagnosed(cli, tmp_path):
    def diagnose(records):
        (tmp_path / "r.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
        return cli("diagnose", "r.jsonl", "--json").json

    return diagnose


def field_records(name, **changes):
    return [msgspec.structs.replace(each, **changes) for each in read_run(path_of(name)).records]


def uncached(requests, api="openai-chat", host="localhost:8080"):
    """The records of a server that computes every token, at one a millisecond."""
    fingerprinter = Fingerprinter()
    for number, body in enumerate(requests):
        tokens = len(json.dumps(body)) // 4
        record = Record(id=str(number), due_at=10.0 * number, host=host, model=body.get("model"))
        record.ttft_ms, record.e2e_ms = tokens, tokens + 50
        record.input_tokens, record.cached_tokens = tokens, 0
        describe(record, api_named(api), body, {}, fingerprinter)
        yield record


@pytest.mark.parametrize(("name", "mend"), OFFERS.items())
def test_the_field_cases(cli, name, mend):
    result = cli("diagnose", path_of(name), "--json").json
    assert result["findings"]
    assert [each["mend"] for each in offers(result)] == ([mend] if mend else [])


def test_the_command_has_a_line_of_its_own_and_names_the_server(cli):
    path = path_of("healthy-llama+tool-order")
    command = "ttft proxy http://127.0.0.1:31006 --mend-only order"
    assert command in map(str.strip, cli("diagnose", path).out.splitlines())
    (finding, *_) = (result := cli("diagnose", path, "--json").json)["findings"]
    assert f"`{command}`" in finding["fix"]
    assert offers(result)[0]["gain_ms"] == pytest.approx(finding["gain_ms"], rel=0.1)


@pytest.mark.parametrize("sign", [{"mends_on": "order"}, {"mends": [Mending("order", 0)]}])
def test_a_mend_that_was_on_is_not_offered_but_stays_on(diagnosed, sign):
    assert offers(diagnosed(field_records("healthy-llama+tool-order", **sign))) == []
    fix = diagnosed(field_records("healthy-llama+nonce", **sign))["findings"][0]["fix"]
    flags = shlex.split(fix.split("`")[-2])[3:]
    assert flags == ["--mend-only", "order", "--mend-only", "changing-text"]


def test_warming_is_promised_no_more_than_the_pause(diagnosed):
    records = field_records("thinking-dropped+conversation")
    (brief,) = offers(diagnosed(records))
    assert brief["gain_ms"] < 500 and "A longer pause saves up to 1.65 s" in brief["note"]
    for number, record in enumerate(records):
        record.due_at += 10 * number
    assert offers(diagnosed(records))[0]["gain_ms"] == pytest.approx(1650, rel=0.05)
    for earlier, record in pairwise(records):
        record.due_at = earlier.due_at + earlier.e2e_ms / 1000 + 0.01
    assert offers(diagnosed(records)) == []


def test_a_host_that_is_no_host_enters_no_command(diagnosed):
    result = diagnosed(field_records("healthy-llama+tool-order", host="--out=a b"))
    assert "upstream" not in offers(result)[0] and "--out" not in result["findings"][0]["fix"]


def test_tools_whose_words_change_get_no_offer(diagnosed):
    tools = [tool(name) for name in ("read", "write", "list")]

    def shuffled(turn):
        return tools[turn % 3 :] + tools[: turn % 3]

    def reworded(turn):
        return [each | {"description": f"{turn} {each['description']}"} for each in shuffled(turn)]

    for tools_at, mends in ((shuffled, ["order"]), (reworded, [])):
        result = diagnosed(list(uncached(bodies(lambda _: RULES, turns=9, tools_at=tools_at))))
        assert "tools" in [each["where"] for each in result["findings"]]
        assert [each["mend"] for each in offers(result)] == mends


def test_claude_without_breakpoints(diagnosed):
    requests = (b | {"model": "claude-sonnet-5-5"} for b in bodies(lambda _: RULES, "anthropic"))
    records = list(uncached(requests, "anthropic", "api.anthropic.com"))
    for record in records:
        record.server_kind = "Anthropic"
    (offer,) = offers(diagnosed(records))
    assert (offer["mend"], offer["upstream"]) == ("breakpoints", "https://api.anthropic.com")
