"""Cause names. Each case has plain evidence for its cause, which need not come first."""

import json
import re
from pathlib import Path

import pytest

from tests.released.pins import records

CAUSES = {
    "cold-start", "connection", "network", "buffering", "reasoning", "retries", "orchestration",
    "retrieval", "queueing", "batch-wait", "head-of-line", "contention", "long-prompt",
    "slow-prefill", "cpu-offload", "context-truncated", "no-prefix-cache", "cache-routing",
    "unstable-prefix",
}  # fmt: skip
# What each request says of a wait of a second.
WITNESSES = {
    "cold-start": {"cold": True, "server": {"load_ms": 900}},
    "connection": {"send_lag_ms": 900, "dns_ms": 100, "connect_ms": 300, "tls_ms": 500},
    "network": {"network_ms": 900},
    "buffering": {"held_ms": 900},
    "reasoning": {"ttft_ms": 100, "reasoning_tokens": 90},
    "retries": {"retries": 1, "retry_ms": 900},
    "orchestration": {"application_ms": 900},
}


def causes_in(outcome):
    return [finding["cause"] for finding in outcome.json["findings"]]


@pytest.mark.parametrize(
    ("command", "writer", "cause"),
    [
        ("diagnose", "sdk", "retrieval"),
        ("diagnose", "proxy", "unstable-prefix"),
        ("diagnose", "simulate", "queueing"),
        ("diagnose", "doctor", "no-prefix-cache"),
        ("diagnose", "doctor", "long-prompt"),
        ("lint", "proxy", "unstable-prefix"),
    ],
)
def test_a_stored_fault_keeps_its_name(cli, command, writer, cause):
    assert cause in causes_in(cli(command, records(writer), "--json"))


@pytest.mark.parametrize("cause", WITNESSES)
def test_a_witnessed_fault_keeps_its_name(cli, tmp_path, cause):
    request = {"type": "request", "version": 1, "ttft_ms": 1000, "ttfv_ms": 1000, "e2e_ms": 1500}
    request |= {"input_tokens": 50, "output_tokens": 100} | WITNESSES[cause]
    lines = (request | {"id": str(n), "due_at": 1_700_000_000 + 600 * n} for n in range(40))
    (tmp_path / "waits.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert cause in causes_in(cli("diagnose", "waits.jsonl", "--json"))


def test_the_manual_lists_every_cause():
    pages = (Path(__file__).parents[2] / "docs").rglob("*.md")
    named = {name for page in pages for name in re.findall(r"`([a-z-]+)`", page.read_text("utf-8"))}
    assert CAUSES - named == set()
