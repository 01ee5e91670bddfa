import json
import os
import resource
import signal
import subprocess
import time
from collections import Counter
from itertools import count, pairwise

import pytest

from tests.support.processes import TTFT, truth_server, ttft
from tests.support.scripted import chat_stream, models, posted, scripted
from ttft.cli.load_flags import LoadFlags
from ttft.errors import InputError
from ttft.inputs.records import read_run
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.runs.bench.sending import LoadPlan, clear_to_send
from ttft.runs.observer import Observer

QUICK = "--ttft-ms 10 --itl-ms 1"
SMALL = ("--input-tokens", 64, "--output-tokens", 4, "--out", "run.jsonl")
CHAT = "/v1/chat/completions"


def by_id(truth):
    return {entry["request_id"]: entry for entry in truth.log}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("pace", [("--concurrency", 4), ("--rate", 100)])
def test_each_request_matches_the_servers_log(cli, rows, pace, workers):
    with truth_server("--ttft-ms 40 --itl-ms 30") as truth:
        result = cli(
            "bench", truth.url, *SMALL, *pace, "--requests", 22, "--workers", workers, "--json"
        ).json
    assert (result["requests"], result["failed"]) == (22, 0)
    log, errors_ms = by_id(truth), []
    for row in rows("run.jsonl"):
        entry = log.pop(row["id"])
        assert (row["input_tokens"], row["output_tokens"]) == (64, 4)
        true_ms = (entry["read_lag_ms"] or 0) + entry["first_token_ms"]
        errors_ms.append(abs(row["ttft_ms"] - row["send_lag_ms"] - true_ms))
    assert (
        len(errors_ms) == 22 and sorted(errors_ms)[11] < 15
    )  # The right token, of those 30 ms apart.


def test_a_stalled_server_does_not_slow_the_schedule(cli, rows):
    with truth_server(f"{QUICK} --stall-at 0.2:500") as truth:
        cli(
            "bench",
            truth.url,
            *SMALL,
            "--rate",
            50,
            "--arrivals",
            "constant",
            "--duration",
            1,
            "--warmup",
            0,
        )
    found = rows("run.jsonl")
    gaps_s = [later["due_at"] - row["due_at"] for row, later in pairwise(found)]
    assert gaps_s == pytest.approx([0.02] * 49, abs=1e-4)
    assert sum(row["ttft_ms"] > 200 for row in found) >= 12


def test_no_run_or_step_finds_an_earlier_ones_prefixes(cli, tmp_path):
    (tmp_path / "own.txt").write_text("the very same long question " * 20)
    with truth_server(f"{QUICK} --prefix-cache") as truth:
        for _ in range(2):
            cli(
                "bench",
                truth.url,
                *SMALL,
                "--requests",
                1,
                "--shared-tokens",
                50,
                "--sweep",
                "concurrency=1,2",
            )
            cli("bench", truth.url, "--prompts", "own.txt", "--output-tokens", 1, "--requests", 2)
    assert len(truth.log) == 16 and max(entry["cached_words"] for entry in truth.log) < 4


def test_groups_share_a_prefix_across_workers(cli, rows):
    flags = (
        "--shared-tokens",
        40,
        "--prefix-groups",
        3,
        "--rate",
        30,
        "--arrivals",
        "constant",
        "--workers",
        2,
    )
    with truth_server("--ttft-ms 0 --itl-ms 1 --prefix-cache") as truth:
        result = cli("bench", truth.url, *SMALL, *flags, "--requests", 15, "--json").json
    assert Counter(row["cached_tokens"] >= 40 for row in rows("run.jsonl")) == {False: 3, True: 12}
    assert not any("cached" in warning for warning in result["warnings"])


@pytest.mark.parametrize("shared_tokens", [0, 40])
def test_lengths_allow_for_a_templates_own_system_prompt(cli, rows, shared_tokens):
    def answer(request):
        messages = request.body["messages"]
        tokens = sum(4 + len(message["content"].split()) for message in messages)
        return chat_stream(prompt_tokens=tokens + 20 * (messages[0]["role"] != "system"))

    with scripted({"/v1/models": models("m"), CHAT: answer}) as (url, _):
        flags = f"--input-tokens 200 --shared-tokens {shared_tokens} --requests 3 --out run.jsonl"
        cli("bench", url, *flags.split())
    assert [row["input_tokens"] for row in rows("run.jsonl")] == [200] * 3


def test_conversations_quote_the_answers_and_think(cli, rows):
    numbers = count()
    routes = {"/v1/models": models("m"), CHAT: lambda _: chat_stream(f"answer {next(numbers)}")}
    with scripted(routes) as (url, seen):
        cli("bench", url, *SMALL, "--turns", 3, "--think-time", 0.1, "--requests", 4, "--warmup", 0)
    assert [len(body["messages"]) for body in posted(seen)] == [1, 3, 5, 1]
    assert [message["content"] for message in posted(seen)[2]["messages"][1::2]] == [
        "answer 0",
        "answer 1",
    ]
    first, second = rows("run.jsonl")[:2]
    assert second["due_at"] - first["due_at"] >= 0.1


def test_lengths_follow_the_servers_own_counts(cli, rows):
    def count_tokens(request):
        words = sum(len(message["content"].split()) for message in request.body["messages"])
        return chat_stream(
            prompt_tokens=30 + round(1.5 * words), prompt_tokens_details={"cached_tokens": 400}
        )

    with scripted({"/v1/models": models("m"), CHAT: count_tokens}) as (url, _):
        result = cli(
            "bench", url, "--input-tokens", 2000, "--requests", 2, "--out", "run.jsonl", "--json"
        ).json
    assert rows("run.jsonl")[0]["input_tokens"] == pytest.approx(2000, rel=0.01)
    assert any("did not ask for" in warning for warning in result["warnings"])


def test_lengths_follow_a_tokenizer(cli):
    from tokenizers import Tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with scripted({"/v1/models": models("m"), CHAT: chat_stream()}) as (url, seen):
        cli("bench", url, "--input-tokens", 700, "--requests", 1, "--tokenizer", name)
    text = posted(seen)[-1]["messages"][0]["content"]
    assert len(Tokenizer.from_pretrained(name).compile().encode(text).ids) == pytest.approx(
        700, abs=2
    )


def test_a_trace_keeps_its_times_and_prefixes_and_can_be_replayed_from_records(cli, rows, tmp_path):
    entries = [(0, 1100, [0, 1, 2]), (1000, 1200, [0, 1, 3]), (3000, 600, [0, 4])]
    lines = [
        {"timestamp": t, "input_length": n, "output_length": 8, "hash_ids": ids}
        for t, n, ids in entries
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with truth_server(f"{QUICK} --prefix-cache") as truth:
        cli(
            "bench",
            truth.url,
            "--trace",
            "trace.jsonl",
            "--time-scale",
            0.1,
            "--length-scale",
            0.25,
            "--out",
            "a.jsonl",
        )
        cli("bench", truth.url, "--trace", "a.jsonl", "--out", "b.jsonl")
    for found in (rows("a.jsonl"), rows("b.jsonl")):
        assert [row["due_at"] - found[0]["due_at"] for row in found] == pytest.approx(
            [0, 0.1, 0.3], abs=1e-3
        )
        assert [(row["input_tokens"], row["output_tokens"]) for row in found] == [
            (275, 2),
            (300, 2),
            (150, 2),
        ]
    assert [row["cached_tokens"] for row in rows("a.jsonl")] == pytest.approx([0, 256, 128], abs=2)


def test_own_bodies_go_out_as_written(cli, tmp_path):
    body = {
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 7,
        "tools": [{"type": "function"}],
    }
    (tmp_path / "bodies.jsonl").write_text(json.dumps({"custom_id": "1", "body": body}))
    with scripted({"/v1/models": models("m"), CHAT: chat_stream()}) as (url, seen):
        cli("bench", url, "--prompts", "bodies.jsonl", "--requests", 1, "--verbatim")
        assert posted(seen)[-1].items() >= (body | {"stream": True, "model": "m"}).items()
        cli("bench", url, "--prompts", "bodies.jsonl", "--requests", 1, "--output-tokens", 2)
        assert posted(seen)[-1]["max_tokens"] == 2
        assert posted(seen)[-1]["messages"][0]["content"].endswith(")\nhi")


def test_a_ramp_adds_users(cli, rows):
    with truth_server("--ttft-ms 50 --itl-ms 0") as truth:
        cli("bench", truth.url, *SMALL, "--concurrency", 1, "--ramp-to", 4, "--duration", 1.2)
    found = rows("run.jsonl")
    quarters = Counter(int((row["due_at"] - found[0]["due_at"]) / 0.3) for row in found)
    assert quarters[3] > 1.8 * quarters[0]


def test_a_cold_start_stands_apart(cli, rows):
    with truth_server(f"{QUICK} --cold-ms 800") as truth:
        result = cli("bench", truth.url, *SMALL, "--requests", 10, "--warmup", 0, "--json").json
    assert [row["cold"] for row in rows("run.jsonl")] == [True] + [False] * 9
    assert result["ttft_ms"]["p99"] < 400 < result["cold"]["max_ttft_ms"]
    assert "p99" in result["ttft_ms"]["unsupported"]


def test_the_slo_is_a_gate(cli):
    with truth_server("--ttft-ms 30 --itl-ms 1") as truth:
        met = cli(
            "bench", truth.url, *SMALL, "--requests", 5, "--slo", "ttft.p95<5s,itl.p95<1s", "--json"
        )
    assert (met.status, met.json["slo"]["good_share"]) == (0, 1)
    missed = cli("report", "run.jsonl", "--slo", "ttft.p50<20ms")
    assert missed.status == 1 and "SLO missed" in missed.out and "Goodput is 0" in missed.words


def test_the_search_finds_the_servers_capacity(cli):
    flags = (
        "--search",
        "--slo",
        "ttft.p50<100ms",
        "--rate",
        10,
        "--arrivals",
        "constant",
        "--duration",
        0.8,
    )
    with truth_server("--ttft-ms 40 --itl-ms 0 --slots 1") as truth:
        done = cli("bench", truth.url, *SMALL, *flags, "--json")
    assert done.status == 0 and 19 <= done.json["max_rate"] <= 32  # One every 40 ms is 25.


def test_server_metrics_cover_the_run_alone(cli):
    numbers = count(100)

    def page(_):
        n = next(numbers)
        names = (
            "request_queue_time_seconds_sum",
            "request_queue_time_seconds_count",
            "num_requests_waiting",
        )
        return (
            200,
            {},
            "".join(
                f"vllm:{a} {b}\n" for a, b in zip(names, (500 + n / 4, n, 3), strict=True)
            ).encode(),
        )

    with truth_server(QUICK) as truth, scripted({"/metrics": page}) as (metrics_url, _):
        result = cli(
            "bench", truth.url, *SMALL, "--requests", 3, "--server-metrics", metrics_url, "--json"
        ).json
        refused = cli("bench", truth.url, "--server-metrics", truth.url)
    (replica,) = result["steps"][0]["replicas"]
    assert (replica["mean_queue_ms"], replica["max_waiting"]) == (250, 3)
    assert refused.status == 2 and "--metrics" in refused.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1 --concurrency 1", "not both"),
        ("--think-time 1", "needs --turns"),
        ("--input-tokens 9-3", "--input-tokens takes"),
        ("--slo ttft<5", "Can't read 'ttft<5'"),
        ("--sweep speed=1", "--sweep takes"),
        ("--search", "needs --slo"),
        ("--rate nan", "must be a number"),
        ("--trace missing.csv", "Can't read missing.csv"),
        ("--extra-body [1]", "must be a JSON object"),
    ],
)
def test_bad_usage_is_refused_before_any_request(cli, flags, message):
    with scripted({}) as (url, seen):
        done = cli("bench", url, *flags.split())
    assert (done.status, seen) == (2, []) and message in done.words


def test_a_large_remote_run_needs_consent():
    remote = [Endpoint(EndpointOptions("https://example.org"))]  # Described, never contacted.

    def cleared(has_consent=False, **length):
        load = LoadFlags(**length).load()
        return clear_to_send(LoadPlan(load, has_consent=has_consent), remote, [load], Observer())

    with pytest.raises(InputError, match="1,400,000 tokens"):
        cleared(requests=2000)
    assert cleared(has_consent=True, duration=9).stop_after_tokens is None
    assert cleared(duration=9).stop_after_tokens == 10**6


@pytest.mark.parametrize(("hard_limit", "status"), [(1000, 0), (100, 2)])
def test_the_open_file_limit_is_raised_or_explained(tmp_path, hard_limit, status):
    with truth_server(QUICK) as truth:
        done = ttft(
            "bench",
            truth.url,
            *SMALL,
            "--concurrency",
            200,
            "--requests",
            200,
            cwd=tmp_path,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit)),
        )
    assert done.returncode == status
    assert "ulimit -n" in done.stderr if status else "200 requests, 0 failed" in done.stdout


@pytest.mark.parametrize(
    "fate", ["ctrl-c", "ctrl-c with workers", "killed", "server dies", "client paused"]
)
def test_a_disturbed_run_stays_readable_and_says_so(tmp_path, fate):
    path = tmp_path / "run.jsonl"
    flags = [
        "--rate",
        "100",
        "--duration",
        "1.5",
        "--json",
        "--workers",
        "2" if "workers" in fate else "1",
    ]
    with truth_server(QUICK) as truth:
        command = [*TTFT, "bench", truth.url, *map(str, SMALL), *flags]
        with subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while not path.exists() or path.read_text().count("\n") < 15:
                assert process.poll() is None
                time.sleep(0.01)
            if fate == "client paused":
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.3)
            number = {"killed": signal.SIGKILL, "client paused": signal.SIGCONT}.get(
                fate, signal.SIGINT
            )
            os.kill(truth.process.pid if fate == "server dies" else process.pid, number)
    assert sum(record.ok for record in read_run(path).records) >= 12
    expected = {
        "killed": "did not finish",
        "server dies": "failed",
        "client paused": "The client was the limit",
    }
    assert expected.get(fate, "Interrupted") in ttft("report", path, "--json").stdout


def test_two_urls_are_loaded_in_turn(cli):
    with (
        truth_server("--ttft-ms 10 --itl-ms 0") as fast,
        truth_server("--ttft-ms 40 --itl-ms 0") as slow,
    ):
        done = cli(
            "compare",
            fast.url,
            slow.url,
            "--requests",
            32,
            "--output-tokens",
            1,
            "--fail-if-worse",
            "10%",
            "--json",
        )
    assert (done.status, done.json["verdict"]) == (1, "worse")
    order = sorted(
        (e["arrival_mono"], side) for side, truth in enumerate((fast, slow)) for e in truth.log
    )
    assert sum(a[1] != b[1] for a, b in pairwise(order)) >= 8
