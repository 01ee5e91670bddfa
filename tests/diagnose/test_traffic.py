import json
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from benchmarks.planted_traffic import diagnosed, faulty_scenario, healthy_scenario
from tests.support import traffic
from tests.support.processes import truth_server
from tests.support.scripted import scripted
from ttft.diagnose import diagnosis
from ttft.diagnose.causes import CAUSES
from ttft.diagnose.causes.cause import Cause
from ttft.record.record import MARKS
from ttft.servers.remedy import Advice


def drawn(count=1000, **medians_ms):
    """Marks whose phases are drawn independently, about these medians."""
    draw, at = np.random.default_rng(0), traffic.START_AT + 2.0 * np.arange(count)
    columns = {MARKS[0]: at, "output_tokens": [101] * count}
    for name in MARKS[1:]:
        columns[name] = at = at + medians_ms.get(name, 0) * draw.lognormal(0, 0.25, count) / 1000
    return columns


def diagnose(cli, tmp_path, columns, *flags):
    return cli(
        "diagnose", traffic.write_jsonl(tmp_path / "marks.jsonl", columns), "--json", *flags
    ).json


def causes(result):
    return [finding["cause"] for finding in result["findings"]]


def test_queueing_comes_first_and_decoding_is_not_the_problem(cli, tmp_path):
    phases = {
        "retrieval_completed_at": 180,
        "inference_started_at": 920,
        "first_token_sent_at": 380,
    }
    columns = drawn(**phases, first_token_received_at=120, response_completed_at=3200)
    result = diagnose(cli, tmp_path, columns)
    first = result["findings"][0]
    assert first["cause"] == "queueing" and first["gain_ms"] == pytest.approx(920, rel=0.06)
    assert first["intervals_ms"]["p50"][0] < first["gain_ms"] < first["intervals_ms"]["p50"][1]
    assert "Decoding is not the problem: tokens then come every 32 ms" in result["verdict"]
    assert {"retrieval", "network"} < set(causes(result))
    waits_ms = traffic.ttft_ms(columns)
    tail_ms = waits_ms[waits_ms >= np.quantile(waits_ms, 0.95)].mean()
    assert sum(phase["ms"] for phase in result["tail_waterfall"]) == pytest.approx(tail_ms, abs=0.1)
    assert result["slowest"][0]["wait_ms"] == pytest.approx(waits_ms.max(), abs=0.1)
    ranked_by_tail = diagnose(cli, tmp_path, columns, "--percentile", 99)["findings"][0]
    assert ranked_by_tail["gain_ms"] == first["gains_ms"]["p99"] > first["gain_ms"]
    assert max(map(len, cli("diagnose", "marks.jsonl").out.splitlines())) <= 80


def test_planted_causes_come_first_and_healthy_traffic_is_left_alone():
    outcomes = [faulty_scenario(seed) for seed in range(36)]
    assert [(right, found) for right, found in outcomes if found not in right] == []
    groups = [healthy_scenario(seed) for seed in range(20)]
    assert sum(bool(group.findings or group.slices or group.change) for group in groups) <= 1


@pytest.mark.parametrize("is_split", [True, False])
def test_the_slice_that_owns_the_tail(is_split):
    group = diagnosed(traffic.simulate(traffic.World(far_region_ms=700), 0), is_split)
    assert [(each.dimension, each.value, each.phase) for each in group.slices] == [
        ("region", "ap", "network")
    ]
    assert (group.percentile, group.findings[0].cause) == ("p95", "network")


def test_the_moment_when_it_changed():
    columns = traffic.simulate(traffic.World(slowed_by=6, pace=10), 0)
    change, starts = diagnosed(columns, True).change, columns[MARKS[0]]
    assert starts[495] < change.at < starts[505] and starts[995] < change.until < starts[1005]
    assert change.phase == "prefill" and change.after_ms > 2 * change.before_ms


def test_a_hosted_api_is_not_split_and_gets_no_flags(cli, tmp_path):
    world = replace(traffic.World(), own_tokens=6000, pace=20)
    columns = traffic.without_start_mark(traffic.simulate(world, 0))
    own = diagnose(cli, tmp_path, columns)
    assert ("prefill", "inferred") in [
        (phase["name"], phase["source"]) for phase in own["waterfall"]
    ]
    hosted = diagnose(cli, tmp_path, columns | {"model": ["gpt-5"] * world.requests})
    assert "server, unsplit" in [phase["name"] for phase in hosted["waterfall"]]
    assert causes(hosted)[0] == "long-prompt" and "queueing" not in causes(hosted)


def test_reasoning_models_are_not_pooled_and_by_groups_by_hand(cli, tmp_path):
    rows = {"ttft_ms": [100, 120, 110] * 100, "ttfv_ms": [100, 120, 4000] * 100}
    rows |= {"model": ["a", "b", "thinker"] * 100, "tier": ["free", "paid"] * 150}
    result = diagnose(cli, tmp_path, rows)
    groups = [(group["name"], group["requests"], causes(group)) for group in result["groups"]]
    assert groups == [("other models", 200, []), ("reasoning models", 100, ["reasoning"])]
    assert len(diagnose(cli, tmp_path, rows, "--by", "tier")["groups"]) == 4
    assert "model, tier" in diagnose(cli, tmp_path, rows, "--by", "colour")["error"]


def test_a_profile_shows_a_slowdown_that_never_lets_up(cli, tmp_path):
    with truth_server("--ttft-ms 10 --itl-ms 1 --per-prompt-token-us 50") as truth:
        cli("doctor", truth.url, "--budget", 2, "--out", "exam")
    columns = drawn(first_token_received_at=800) | {"input_tokens": [1000] * 1000}
    del columns["inference_started_at"], columns["first_token_sent_at"]
    first = diagnose(cli, tmp_path, columns, "--profile", "exam")["findings"][0]
    assert first["cause"] == "contention" and first["gain_ms"] == pytest.approx(740, rel=0.1)
    assert (
        "not a doctor's profile"
        in diagnose(cli, tmp_path, columns, "--profile", "marks.jsonl")["error"]
    )


@pytest.mark.parametrize(
    ("fault", "load", "cause"),
    [
        ("--slots 1", "--concurrency 8", "queueing"),
        ("--slots 2 --hold-slots", "--concurrency 8", "queueing"),
        ("--buffer --itl-ms 40", "--concurrency 16", "buffering"),
        ("--buffer --itl-ms 5", "--rate 30 --output-tokens 40-160", "buffering"),
        # Always busy, so that only the tiny warm-up had the server to itself.
        (
            "--per-prompt-token-us 100",
            "--rate 40 --input-tokens 4000 --shared-tokens 3600",
            "no-prefix-cache",
        ),
    ],
)
def test_a_load_run_on_real_sockets(cli, fault, load, cause):
    with truth_server(f"--ttft-ms 40 --itl-ms 4 {fault}") as truth:
        cli("bench", truth.url, *f"--requests 32 --output-tokens 14 {load} --out run.jsonl".split())
    assert causes(cli("diagnose", "run.jsonl", "--json").json)[0] == cause


def test_prompts_of_one_length_show_no_long_prompt(cli, tmp_path):
    tokens = np.random.default_rng(0).integers(1000, 3000, 100)
    for lengths, cause in ((tokens, "long-prompt"), (np.full(100, 2000), "unexplained")):
        columns = {"input_tokens": lengths.tolist(), "ttft_ms": (0.4 * lengths).tolist()}
        path = tmp_path / "waits.json"
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        path.write_text("\n".join(map(json.dumps, rows)))
        first = cli("diagnose", path, "--json").json["findings"][0]
        assert first["cause"] == cause
    assert "prompts of one length" in first["evidence"] and "ttft doctor" in first["fix"]


def test_a_new_cause_needs_only_its_file_and_its_line(cli, tmp_path, monkeypatch):
    """The example of docs/architecture.md."""

    def in_traffic(traffic):
        if met := traffic.affected_by(traffic.ledger.spent_ms("send")):
            evidence = f"{met.who} wait for their upload, typically {met.usual}."
            yield met.claim(evidence, [Advice("Send smaller images.")])

    upload = Cause("upload", in_traffic=in_traffic, summary="Requests are slow to upload")
    monkeypatch.setattr(diagnosis, "CAUSES", [*CAUSES, upload])
    rows = {"ttft_ms": [500] * 50, "send_ms": [400] * 50}
    first = diagnose(cli, tmp_path, rows)["findings"][0]
    assert (first["cause"], first["gain_ms"]) == ("upload", 400)
    assert first["remedies"] == [{"kind": "advice", "text": "Send smaller images."}]
    assert "upload: saves 400 ms" in cli("diagnose", "marks.jsonl").words


def vllm_page(queue_s, prefill_s, hit_share=0.8):
    scrapes = count(50)

    def page(_):
        requests = 10 * next(scrapes)
        seconds = {"time_to_first_token": queue_s + prefill_s, "request_queue_time": queue_s}
        values = {"prefix_cache_queries_total": 2000, "prefix_cache_hits_total": 2000 * hit_share}
        for name, each_s in (seconds | {"request_prefill_time": prefill_s}).items():
            values |= {f"{name}_seconds_sum": each_s, f"{name}_seconds_count": 1}
        lines = (f'vllm:{name}{{model="m"}} {value * requests}\n' for name, value in values.items())
        return 200, {}, "".join(lines).encode()

    return {"/metrics": page}


@pytest.mark.parametrize(
    ("first", "second", "found", "blames_second"),
    [
        ((0.01, 0.1), (0.02, 0.1), [], False),
        ((0.9, 0.1), (1.0, 0.1), ["queueing"], False),
        ((0.01, 0.9, 0), (0.01, 0.9, 0), ["long-prompt", "no-prefix-cache"], False),
        ((0.01, 0.1), (2.0, 0.1), ["queueing"], True),
        ((0.01, 0.1), (0.01, 0.6, 0.1), ["cache-routing"], True),
        ((0.01, 0.1), (0.01, 0.9), ["contention"], True),
    ],
)
def test_server_metrics_name_what_owns_the_wait(cli, first, second, found, blames_second):
    with scripted(vllm_page(*first)) as (one, seen), scripted(vllm_page(*second)) as (two, _):
        outcome = cli(
            "diagnose",
            "--server-metrics",
            one,
            two,
            "--duration",
            0.05,
            "--json",
            "--html",
            "p.html",
        )
    assert causes(outcome.json) == found
    assert outcome.json["slow_replica"] == (f"{two}/metrics" if blames_second else None)
    assert {request.path for request in seen} == {"/metrics"}, json.dumps(outcome.json)


def test_no_slots_are_advised_for_a_server_that_answers_all_at_once(cli, tmp_path):
    """Four arrive together, take turns at the prefill, and are then answered side by side."""
    arrived = traffic.START_AT + 30.0 * (np.arange(200) // 4)
    started = arrived + 0.5 * (np.arange(200) % 4)
    columns = {
        "request_received_at": arrived,
        "inference_queued_at": arrived,
        "inference_started_at": started,
        "first_token_sent_at": started + 0.5,
        "first_token_received_at": started + 0.5,
        "response_completed_at": started + 10,
    }
    finding = diagnose(cli, tmp_path, columns)["findings"][0]
    assert finding["cause"] == "queueing" and "Up to 4" in finding["evidence"]
    assert "slots" not in finding["fix"]
