"""`ttft lint --mend`, and the plain lint's pointer to it."""

import json
import shlex
from pathlib import Path

import pytest

from tests.diagnose.test_mend_offers import offers
from tests.proxy.test_mending import RULES, bodies, clock
from tests.support.chats import CHAT_APIS, tool

KEPT = Path(__file__).with_name("kept_prompts")
TOOLS = [tool(name) for name in ("read", "write", "list")]


@pytest.fixture
def log(tmp_path):
    def write(requests):
        (tmp_path / "my log.jsonl").write_text("\n".join(map(json.dumps, requests)))
        return "my log.jsonl"

    return write


@pytest.mark.parametrize("api", CHAT_APIS)
def test_a_clock_is_moved_and_spares_what_the_finding_says(cli, log, api):
    result = cli("lint", log(bodies(clock, api, turns=12)), "--mend", "--json").json
    (gain,), (finding,) = result["mends"], result["findings"]
    assert (gain["name"], gain["requests"], gain["line"]) == ("changing-text", 11, 2)
    assert gain["changes"][1:3] == ["- Time: 10:01", "+ [Part 1 is given later.]"]
    assert gain["changes"][-1] == "+ Time: 10:01"
    # The first rewrite misses the cache once more.
    assert gain["spared_tokens"] == pytest.approx(finding["tokens"] * 12 * 10 / 11, rel=0.05)
    assert gain["gain_ms"] == pytest.approx(finding["gain_ms"] * 10 / 11, rel=0.05)


def test_the_pointer_works_when_pasted(cli, log):
    requests = bodies(lambda _: RULES, tools_at=lambda turn: TOOLS[turn % 3 :] + TOOLS[: turn % 3])
    plain = cli("lint", log(requests), "--provider", "openai")
    (command,) = (line for line in plain.out.splitlines() if "ttft lint" in line)
    _, *arguments = shlex.split(command)
    assert "--provider" in arguments and "With --mend" not in plain.out
    tried = cli(*arguments)
    assert "order of the tools: - write, list, read + read, write, list" in tried.words
    assert "\n  ttft proxy https://api.openai.com --mend-only order " in tried.out
    assert "breakpoints would act on 6 of 6 requests. The trial shows no gain" in tried.words


def test_a_mend_whose_gain_another_hides_is_offered_with_it(cli, log):
    path = log(bodies(clock, turns=12, tools_at=lambda turn: TOOLS[turn % 3 :] + TOOLS[: turn % 3]))
    offered = offers(cli("lint", path, "--json").json)
    assert offered
    for offer in offered:
        assert {offer["mend"], *offer["other_mends"]} == {"order", "changing-text"}


def test_each_mend_can_be_tried_alone(cli, log):
    path = log(bodies(clock, tools_at=lambda turn: TOOLS[turn % 3 :] + TOOLS[: turn % 3]))
    for flags, names in (("--mend", {"order", "changing-text"}), ("--mend-only=order", {"order"})):
        assert {each["name"] for each in cli("lint", path, flags, "--json").json["mends"]} == names
    assert cli("lint", path, "--json").json["mends"] is None


def test_breakpoints_are_shown_by_their_places(cli, log):
    path = log(b | {"model": "claude-sonnet-5-5"} for b in bodies(lambda _: RULES, "anthropic"))
    result = cli("lint", path, "--provider", "anthropic", "--mend", "--json").json
    (gain,) = result["mends"]
    assert gain["changes"] == ["cache breakpoints:", "+ system[0]", "+ messages[0].content[0]"]
    assert [each["mend"] for each in offers(result)] == ["breakpoints"]


def test_a_change_deep_in_a_long_line_shows_and_a_key_beside_it_does_not(cli, log):
    key, line = "sk-" + "a1" * 12, RULES.replace("\n", " ")
    path = log(bodies(lambda turn: f"{line[:900]} {key} \x1b[2J It is 10:{turn:02}. {line}"))
    shown = cli("lint", path, "--mend").out.partition("With --mend")[2]
    assert "10:01" in shown and key not in shown and "\x1b" not in shown


def test_what_no_mend_cures_is_told_so(cli):
    path = KEPT / "healthy-llama+pruning.jsonl.gz"
    assert "mend" not in cli("lint", path).out.replace(str(path), "")
    assert "No mend would rewrite any of these requests." in cli("lint", path, "--mend").words


def test_a_context_length_is_shown_before_and_after(cli):
    result = cli("lint", KEPT / "ollama-reload+num-ctx.jsonl.gz", "--mend", "--json").json
    place, before, after = result["mends"][0]["changes"]
    assert place == "options:" and '"num_ctx": 10425' in before and '"num_ctx": 20648' in after
    assert result["mend_command"] == "ttft proxy http://127.0.0.1:23710 --mend-only steady-options"


def test_records_without_prompts_can_not_be_tried(cli):
    path = KEPT.with_name("field") / "healthy-llama+nonce.jsonl.gz"
    refused = cli("lint", path, "--mend")
    assert refused.status == 2 and "--keep-prompts" in refused.words
    plain = cli("lint", path).words
    assert "--mend-only changing-text" in plain and "ttft lint" not in plain
