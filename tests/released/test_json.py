"""The keys of every `--json` answer, and exit codes."""

import itertools
import json

import pytest

from tests.released.pins import PROFILE, key_paths, records
from tests.support.processes import truth_server
from tests.support.scripted import models, scripted

GPU = ["--model", "llama-3.1-8b", "--hardware", "H100-SXM"]
LOAD = ["--rate", 3, "--requests", 20, "--output-tokens", 4]
SMALL_LOAD = ["--requests", 4, "--input-tokens", 20, "--output-tokens", 3]
MET = "ttft.p50<60s,itl.p50<60s"
MISSED = "ttft.p50<0.01ms,itl.p50<0.01ms"
# Name: the exit code, and the command.
FROM_FILES = {
    "report": (0, ["report", records("sdk")]),
    "report-sweep": (0, ["report", records("sweep")]),
    "report-search": (0, ["report", records("search")]),
    "report-doctor": (0, ["report", records("doctor")]),
    "report-missed": (1, ["report", records("serve"), "--slo", MISSED]),
    "compare": (0, ["compare", records("serve"), records("proxy")]),
    "compare-worse": (1, ["compare", records("serve"), records("proxy"), "--fail-if-worse", 10]),
    "diagnose": (0, ["diagnose", records("proxy"), "--profile", PROFILE]),
    "diagnose-groups": (0, ["diagnose", records("sdk"), "--by", "region"]),
    "lint": (0, ["lint", records("proxy"), "--profile", PROFILE]),
    "lint-over": (1, ["lint", records("proxy"), "--fail-over", 0]),
    "estimate": (0, ["estimate", *GPU, "--cold", "--new-connection", "--round-trip", 40]),
    "estimate-several": (0, ["estimate", *GPU, "--input-tokens", "500,8000"]),
    "estimate-profile": (0, ["estimate", "--hardware", PROFILE]),
    "simulate": (0, ["simulate", *GPU, *LOAD, "--replicas", 2, "--slo", MET]),
    "simulate-missed": (1, ["simulate", "--profile", PROFILE, *LOAD, "--slo", MISSED]),
    "tune": (0, ["tune", *GPU, *LOAD, "--max-workers", 2, "--slo", MET]),
    "tune-missed": (1, ["tune", *GPU, *LOAD, "--max-workers", 1, "--slo", MISSED]),
}
FROM_A_SERVER = {
    "plain": (0, []),
    "sweep": (0, ["--sweep", "concurrency=1,2", "--slo", MET]),
    "missed": (1, ["--slo", MISSED]),
}


def keys_of(outcome, status=0):
    assert outcome.status == status, outcome.words
    return key_paths(outcome.json)


@pytest.mark.parametrize("case", FROM_FILES)
def test_from_files(cli, assert_kept, case):
    status, command = FROM_FILES[case]
    assert_kept(keys_of(cli(*command, "--json"), status))


@pytest.mark.parametrize("case", FROM_A_SERVER)
def test_bench(cli, assert_kept, quick_server, case):
    status, flags = FROM_A_SERVER[case]
    assert_kept(keys_of(cli("bench", quick_server.url, *SMALL_LOAD, *flags, "--json"), status))


def test_compare_of_two_servers(cli, assert_kept, quick_server):
    url = quick_server.url
    assert_kept(keys_of(cli("compare", url, url, *SMALL_LOAD, "--json")))


def test_doctor(cli, assert_kept, tmp_path):
    with truth_server("--ttft-ms 2 --itl-ms 5 --reasoning-tokens 30") as server:
        outcome = cli("doctor", server.url, "--budget", 3, "--target", 20, "--out", "run", "--json")
    profile = json.loads((tmp_path / "run/profile.json").read_text())
    # Which probes fit in the budget depends on the machine. A stored run holds the deeper keys.
    keys = {path for path in keys_of(outcome) if path.count(".") <= 1}
    files = {path.name for path in (tmp_path / "run").iterdir()}
    assert_kept({"answer": keys, "profile": set(profile), "files": files})


def test_diagnose_of_slices_and_of_a_change(cli, assert_kept, tmp_path):
    rows = ["request_received_at,ttft_ms,region"]
    for number in range(400):
        region = "eu" if number % 4 else "ap"
        ttft_ms = 100 + number % 7
        if region == "ap":
            ttft_ms += 2000
        if number >= 200:
            ttft_ms += 500
        rows.append(f"{1_700_000_000 + 10 * number},{ttft_ms},{region}")
    (tmp_path / "waits.csv").write_text("\n".join(rows))
    keys = keys_of(cli("diagnose", "waits.csv", "--json"))
    assert_kept({path for path in keys if path.startswith(("slices", "change"))})


@pytest.fixture
def queueing_replica():
    """The URL of a vLLM page on which each request waits 2 s of its 2.1 s in the queue."""
    finished = itertools.count(100, 100)

    def page(_):
        count = next(finished)
        samples = {
            "num_requests_waiting": 30,
            "num_requests_running": 8,
            "prompt_tokens_total": 1000 * count,
            "prefix_cache_queries_total": 1000 * count,
            "prefix_cache_hits_total": 500 * count,
            "time_to_first_token_seconds_sum": 2.1 * count,
            "time_to_first_token_seconds_count": count,
            "request_queue_time_seconds_sum": 2 * count,
            "request_queue_time_seconds_count": count,
            "request_prefill_time_seconds_sum": 0.1 * count,
            "request_prefill_time_seconds_count": count,
        }
        return 200, {}, "".join(f"vllm:{n} {value}\n" for n, value in samples.items()).encode()

    with scripted({"/metrics": page}) as (url, _):
        yield f"{url}/metrics"


def test_diagnose_of_server_metrics(cli, assert_kept, queueing_replica):
    outcome = cli("diagnose", "--server-metrics", queueing_replica, "--duration", 0.2, "--json")
    assert_kept(keys_of(outcome))


def test_bench_with_server_metrics(cli, assert_kept, quick_server, queueing_replica):
    flags = [*SMALL_LOAD, "--server-metrics", queueing_replica, "--json"]
    assert_kept(
        {key for key in keys_of(cli("bench", quick_server.url, *flags)) if "replicas" in key}
    )


@pytest.mark.parametrize(
    "command",
    [
        ["report", "absent.jsonl"],
        ["diagnose", "absent.jsonl"],
        ["lint", "absent.jsonl"],
        ["compare", "absent.jsonl", "absent.jsonl"],
        ["estimate", "--hardware", "abacus"],
        ["simulate", "--profile", "absent.json"],
        ["tune", *GPU, "--slo", "soon"],
    ],
    ids=lambda command: command[0],
)
def test_bad_input_exits_2_with_an_error(cli, command):
    outcome = cli(*command, "--json")
    assert outcome.status == 2
    assert outcome.json["error"]


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_a_server_that_cannot_be_measured_exits_1_with_an_error(cli, command):
    routes = {"/v1/models": models("tides"), "/v1/chat/completions": (500, {}, {"error": "down"})}
    with scripted(routes) as (url, _):
        outcome = cli(command, url, "--json")
    assert outcome.status == 1
    assert outcome.json["error"]


def test_bad_usage_exits_2(cli):
    assert cli("no-such-command").status == 2
    assert cli("report", records("sdk"), "--no-such-flag").status == 2
