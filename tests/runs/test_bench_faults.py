"""Bench against servers that fail, and runs that send other than was asked."""

import asyncio
import time

import pytest

from tests.support import faulty as ways
from tests.support.faulty import faulty
from ttft.apis.api import Dialect
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import TextPrompt
from ttft.cli.output import default_path
from ttft.net import exchange
from ttft.net.client import Client
from ttft.net.connection import KERNEL_TIMESTAMPS
from ttft.net.endpoint import Endpoint, EndpointOptions

SMALL = ("--input-tokens", 64, "--output-tokens", 4, "--json")


@pytest.mark.parametrize("drop", [ways.reset, ways.close])
def test_a_request_that_was_read_and_dropped_fails_and_is_not_resent(cli, drop):
    with faulty(lambda number: ways.answer if number % 5 else drop) as (url, prompts):
        result = cli("bench", url, *SMALL, "--requests", 20).json
    assert (len(prompts), result["requests"], result["failed"]) == (22, 20, 4)


def test_resends_to_a_server_that_closes_after_each_answer_are_told(cli):
    with faulty(lambda _: ways.answer_and_close) as (url, prompts):
        result = cli("bench", url, *SMALL, "--requests", 5).json
    assert (len(prompts), result["failed"]) == (7, 0)
    assert "5 requests had to be sent again" in result["warnings"][0]


@pytest.mark.skipif(not KERNEL_TIMESTAMPS, reason="only Linux tells what was acknowledged")
def test_a_connection_closed_while_idle_costs_no_failure():
    dialect = Dialect(OPENAI_CHAT, "m")

    def answer_then_time_out(sock, body):
        ways.answer(sock, body)
        sock.close()

    async def send_three(url):
        async with Client(Endpoint(EndpointOptions(url), {})) as client:
            for _ in range(3):
                record = await client.stream(dialect, dialect.body(TextPrompt("hello", 1)))
                time.sleep(0.1)  # So that the loop does not see the close.
            return record

    with faulty(lambda n: answer_then_time_out if n == 2 else ways.answer) as (url, prompts):
        record = asyncio.run(send_three(url))
    assert (len(prompts), record.failure, record.retries) == (3, None, 0)


@pytest.mark.parametrize(
    "length", [("--duration", 0.1), ("--requests", 1, "--stall-timeout", 0.3)], ids=str
)
def test_an_endless_stream_is_a_failure_and_the_run_ends(cli, monkeypatch, length):
    monkeypatch.setattr(exchange, "_OVERRUN_GRACE_NS", 100_000_000)
    monkeypatch.setattr(exchange, "_AFTER_END_S", 0.05)
    with faulty(lambda _: ways.never_end) as (url, _):
        result = cli("bench", url, *SMALL, *length).json
    assert (result["requests"], result["failed"]) == (1, 1)
    assert "ran on past its limit of 4 tokens" in result["error"]


def test_after_a_refused_warm_up_the_true_length_is_reported(cli):
    with faulty(lambda number: ways.refuse if number == 1 else ways.answer) as (url, _):
        result = cli("bench", url, "--input-tokens", 500, "--requests", 3, "--json").json
    assert result["workload"]["input_tokens"] == "1000"
    assert "averaged 1,000 tokens, not the 500" in result["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "is_warned"),
    [
        (("--verbatim", "--requests", 1, "--sweep", "concurrency=1,2"), True),
        (("--verbatim", "--requests", 4), True),
        (("--verbatim", "--requests", 3), False),
        (("--requests", 4, "--sweep", "concurrency=1,2"), False),
    ],
)
def test_replayed_prompts_are_warned_of(cli, tmp_path, flags, is_warned):
    (tmp_path / "own.txt").write_text("one question\nanother\na third\n")
    with faulty(lambda _: ways.answer) as (url, _):
        result = cli("bench", url, "--prompts", "own.txt", *flags, "--json").json
    assert any("--verbatim replayed" in each for each in result["warnings"]) == is_warned


def test_records_may_be_thrown_away(cli):
    with faulty(lambda _: ways.answer) as (url, _):
        result = cli("bench", url, *SMALL, "--requests", 3, "--out", "/dev/null").json
    assert (result["requests"], result["records"]) == (3, "/dev/null")


def test_runs_started_in_one_second_get_paths_of_their_own():
    assert len({default_path("doctor") for _ in range(5)}) == 5
