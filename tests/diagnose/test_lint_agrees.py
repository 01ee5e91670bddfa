"""`lint` and `diagnose` on the same records.

Each file was recorded by `ttft proxy --keep-prompts`, between stand-ins for the server and the
application that its name gives.
"""

import gzip
import json
from pathlib import Path

import pytest

RECORDED = Path(__file__).with_name("kept_prompts")
# The lint's one finding, with the requests that it touches and words of it.
CASES = {
    "healthy-llama+tool-order": ("unstable-prefix", "tool-order", 19, "Sort the tools"),
    "healthy-llama+nonce": ("unstable-prefix", "random-id", 23, "ATTRIBUTION_HEADER=0"),
    "healthy-llama+pruning": ("unstable-prefix", "rewritten-history", 6, "tool results"),
    "healthy-ollama+titles": ("cache-eviction", "evicted", 17, "OLLAMA_NUM_PARALLEL=3"),
    "ollama-reload+num-ctx": ("model-reload", "option", 15, "num_ctx"),
    "thinking-dropped+conversation": ("no-prefix-cache", "thinking-dropped", 23, "template"),
}
STAND_IN_TOKENS_PER_S = 1500


def records_of(name):
    text = gzip.decompress((RECORDED / f"{name}.jsonl.gz").read_bytes())
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def run(cli, tmp_path):
    def run(command, records, *flags):
        (tmp_path / "r.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return cli(command, "r.jsonl", "--json", *flags).json

    return run


@pytest.mark.parametrize("name", CASES)
def test_both_name_the_same_fault(run, name):
    cause, why, requests, words = CASES[name]
    records = records_of(name)
    lint = run("lint", records)
    (finding,) = lint["findings"]
    assert (finding["cause"], finding["why"], finding["requests"]) == (cause, why, requests)
    assert words in finding["evidence"] + finding["fix"]
    first = run("diagnose", records)["findings"][0]
    assert (first["cause"], first["where"]) == (cause, finding["where"])

    computed_tokens = lint["mean_tokens"] * (1 - lint["cached_share"])
    assert 1000 * computed_tokens / lint["prefill_ms"] == pytest.approx(STAND_IN_TOKENS_PER_S, 0.1)
    if "cached_tokens" in records[0]:
        cached_tokens = sum(each["cached_tokens"] for each in records)
        reported_share = cached_tokens / sum(each["input_tokens"] for each in records)
        assert lint["cached_share"] == pytest.approx(reported_share, abs=0.001)

    (blind,) = run("lint", [{k: v for k, v in r.items() if k != "body"} for r in records])[
        "findings"
    ]
    assert (blind["cause"], blind["evidence"]) == (cause, first["evidence"])
    assert blind["gain_ms"] == pytest.approx(finding["gain_ms"], rel=0.15)


def test_both_leave_a_healthy_conversation_alone(run):
    records = records_of("healthy-llama+conversation")
    assert run("lint", records)["findings"] == run("diagnose", records)["findings"] == []
    # These rules would have it miss, for want of a breakpoint. The server's counts say that it hit.
    assert run("lint", records, "--provider", "anthropic")["findings"] == []


def test_a_change_that_the_server_ignores_is_no_finding(run):
    records = records_of("healthy-llama+nonce")
    for record in records[1:]:
        record["cached_tokens"] = record["input_tokens"] - 20
    assert run("lint", records)["findings"] == []


def test_a_torn_line_is_skipped_with_a_warning(cli, tmp_path):
    lines = [json.dumps(each, separators=(",", ":")) for each in records_of("healthy-llama+nonce")]
    lines[3] = lines[3][:500]
    (tmp_path / "r.jsonl").write_text("\n".join(lines))
    lint = cli("lint", "r.jsonl", "--json").json
    assert lint["requests"] == 23 and "line 4" in lint["warnings"][0]


@pytest.mark.parametrize(
    ("name", "words"),
    [("ollama-tools+assistant-clock", "time is"), ("ollama-tools+satellites", "in area")],
)
def test_the_lint_quotes_the_change_and_keeps_to_the_servers_prefill(run, name, words):
    records = records_of(name)
    lint = run("lint", records)
    (finding,) = lint["findings"]
    first = run("diagnose", records)["findings"][0]
    assert finding["cause"] == first["cause"] == "unstable-prefix"
    assert finding["where"] == first["where"] and words in finding["excerpts"][0]
    reported_ms = sum(each["server"]["prefill_ms"] for each in records) / len(records)
    assert lint["prefill_ms"] == pytest.approx(reported_ms, abs=0.1)
