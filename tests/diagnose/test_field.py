"""Faults that people have reported, and their near relations, with the right answers.

A file named SERVER+APPLICATION was recorded by `ttft proxy` on a busy host, between stand-ins for
the two with one fault planted. The others are of real software, or in other tools' formats.
"""

import heapq
from pathlib import Path

import msgspec
import numpy as np
import pytest

from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.inputs.sources import Loaded
from ttft.record.record import Failure, FailureKind, Fingerprint, Record, ServerTimings, Traits
from ttft.record.table import Table
from ttft.record.tabulate import tabulate

FIELD = Path(__file__).with_name("field")
# The first finding, its kind, and words of its evidence or fix.
FAULTS = {
    "ollama-reload+num-ctx": ("model-reload", "option", "num_ctx"),
    "ollama-reload+embed-then-chat": ("model-reload", "other-model", "OLLAMA_MAX_LOADED_MODELS"),
    "ollama-reload+swap": ("model-reload", "other-model", "small"),
    "healthy-ollama+titles": ("cache-eviction", "evicted", "side requests"),
    "ollama-titles": ("cache-eviction", "evicted", "OLLAMA_NUM_PARALLEL=2"),
    "healthy-llama+two": ("cache-eviction", "evicted", "another conversation"),
    "expire+pauses": ("cache-eviction", "expired", "pause"),
    "expire-blind+pauses": ("cache-eviction", "expired", "never sent"),
    "healthy-llama+tool-order": ("unstable-prefix", "tool-order", "19 of 20"),
    "healthy-llama+nonce": ("unstable-prefix", "changing-value", "ATTRIBUTION_HEADER=0"),
    "healthy-llama+pruning": (
        "unstable-prefix",
        "rewritten-history",
        "tool results are rewritten in 6 of 36",
    ),
    "healthy-llama+sliding": ("unstable-prefix", "sliding-history", "oldest turns"),
    "healthy-ollama+clock": (
        "unstable-prefix",
        "changing-value",
        "system prompt (messages[0].content)",
    ),
    "aider-conversation": (
        "unstable-prefix",
        "changing-value",
        "(messages[5].content) changes in 5",
    ),
    "ollama-tools+assistant-clock": (
        "unstable-prefix",
        "changing-value",
        "system prompt (messages[0].content)",
    ),
    "ollama-tools+satellites": (
        "unstable-prefix",
        "changing-value",
        "system prompt (messages[0].content)",
    ),
    "thinking-dropped+conversation": ("no-prefix-cache", "thinking-dropped", "template"),
    "hybrid+mixedh": ("no-prefix-cache", "no-rewind", "checkpoints"),
    "hybrid+faq": ("no-prefix-cache", "off", "this model can't use it"),
    "off+quiet": ("no-prefix-cache", "off", "never sent"),
    "vllm-cache-off": ("no-prefix-cache", "off", "cache is off"),
    "one-at-a-time": ("no-prefix-cache", "uncached", "uncached"),
    "lottery+conversation": ("cache-routing", "scattered", "replicas"),
    "replicas+conversations": ("cache-routing", "scattered", "replicas"),
    "one-slot+users": ("queueing", None, "only 1 being answered. Start Ollama with OLLAMA_NUM"),
    "vision+photos": ("request-feature", "images", "Scale images down"),
    "compiling+lengths": ("unexplained", None, "Suspects: a server that had just started"),
    "ollama-one-slot": ("queueing", None, "only 1 being answered"),
    "nginx-delaying": ("queueing", "rate-limit", "every 5.00 s"),
    "litellm-one-at-a-time": ("gateway", None, "max_parallel_requests"),
    "llama-sleeps": ("cold-start", None, "--sleep-idle-seconds"),
    "completion+sliding": ("unstable-prefix", "sliding-history", "oldest turns"),
    "llama-titles": ("cache-eviction", "evicted", "--cache-ram"),
    "blocking-front+bursts": ("unexplained", None, "block each other"),
    "one-slot+thinking-titles": ("queueing", None, "Open WebUI's side requests"),
    "healthy-llama+moving-document": ("unstable-prefix", "evidence-first", "in the system prompt"),
    "silent+memories": ("unstable-prefix", "changing-value", "content) changes in 21 of 24"),
    "dozing+pauses": ("cold-start", None, "the model stayed loaded"),
    "litellm-retrying": ("retries", "in-gateway", "max_parallel_requests"),
    "cut+ollama-chat": ("context-truncated", None, "OLLAMA_CONTEXT_LENGTH=8192"),
    "grammar+schema": ("request-feature", "schema", "response_format"),
    "images+images": ("request-feature", "images", "images"),
    "beside+logprobs": ("request-feature", "logprobs", "beside"),
    "rate-limit+conversation": ("retries", None, "rate limit"),
    "long-prefill+mixed-lengths": ("head-of-line", None, "up to 40,0"),
    "nap+pauses": ("cold-start", None, "idleness"),
    "content-filter+longs": ("buffering", "blocks", "80 tokens"),
    "output-guardrail+longs": ("buffering", "whole", "guardrail"),
    "gateway-credentials+shorts": ("gateway", None, "LiteLLM"),
    "hidden-thinking+shorts": ("reasoning", None, "think"),
    "uncounted-thinking+shorts": ("unexplained", None, "thinking that is not shown"),
    "spiky+conversation": ("unexplained", None, "ttft doctor 127.0.0.1:"),
    "starved-client": ("client", None, "stalled"),
    "vllm-capped": ("client", None, "--max-concurrency"),
    "sglang-trace": ("queueing", None, "inferred"),
}
HEALTHY = [
    "healthy+rag",
    "healthy-llama+conversation",
    "healthy-llama+reread",
    "healthy-ollama+ollama-chat",
]


def path_of(name):
    return next(FIELD.glob(f"{name}.*"))


def causes(result):
    return [finding["cause"] for finding in result["findings"]]


def test_long_turns_after_short_pauses_are_not_cold(cli):
    assert "cold-start" not in causes(cli("diagnose", path_of("llama-titles"), "--json").json)


def test_a_queue_that_never_clears_is_not_overhead(cli):
    result = cli("diagnose", path_of("one-slot+users"), "--json").json
    assert causes(result) == ["queueing", "cache-eviction"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_right_cause_comes_first(cli, name):
    result = cli("diagnose", path_of(name), "--json").json
    cause, why, words = FAULTS[name]
    first = result["findings"][0]
    assert (first["cause"], first["why"]) == (cause, why)
    assert words in f"{first['evidence']} {first['fix']}"
    assert not {"contention", "network"} & set(causes(result))


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_traffic_gets_no_finding(cli, name):
    assert causes(cli("diagnose", path_of(name), "--json").json) == []


def test_time_outside_an_engines_figures_is_no_network(cli):
    result = cli("diagnose", path_of("vllm-own-timings"), "--json").json
    assert causes(result) == ["slow-prefill", "server-overhead"]


def test_a_prefill_too_quick_to_be_true_is_doubted(cli):
    for command in ("diagnose", "report"):
        assert "350,000 tokens a second" in cli(command, path_of("vllm-replayed")).words


@pytest.mark.parametrize(("name", "gave_up"), [("client-gave-up", 3), ("stalled-upstream", 40)])
def test_clients_that_gave_up_are_in_every_figure(cli, name, gave_up):
    diagnosed = cli("diagnose", path_of(name), "--json").json
    reported = cli("report", path_of(name), "--json", "--slo", "ttft.p95<60s,errors<100%")
    assert diagnosed["failed"] == reported.json["failed"] == gave_up
    assert diagnosed["wait_ms"]["p95"] is None and "gave up" in diagnosed["verdict"]
    assert reported.status == 1


def diagnosed(records):
    loaded = Loaded(Table.of(tabulate(records)), None, [])
    return diagnose_traffic(loaded, Assumptions()).groups[0]


def request(due_at, ttft_ms, tokens=300, host="127.0.0.1:8000", answer_ms=300, **fields):
    times = {"ttft_ms": ttft_ms, "ttfv_ms": ttft_ms, "e2e_ms": ttft_ms + answer_ms}
    return Record(id="", due_at=due_at, input_tokens=int(tokens), host=host, **times, **fields)


def test_a_queue_before_an_engine_that_reports_none():
    draw, free_at, records = np.random.default_rng(0), [0.0, 0.0], []
    for due_at in np.cumsum(draw.exponential(0.6, 150)).tolist():
        start_at, answer_ms = max(due_at, heapq.heappop(free_at)), draw.uniform(600, 1500)
        timings = ServerTimings(queue_ms=0.1, prefill_ms=40)
        wait_ms = 1000 * (start_at - due_at) + 45
        records.append(request(due_at, wait_ms, answer_ms=answer_ms, server=timings))
        heapq.heappush(free_at, due_at + (wait_ms + answer_ms) / 1000)
    first = diagnosed(records).findings[0]
    assert (first.cause, first.why) == ("queueing", "in-front") and "gateway" in first.fix


def test_a_batch_that_runs_out_of_kv_is_a_queue():
    """No fixed number runs at once: a request starts when its tokens fit."""
    draw, running, records, start_at = np.random.default_rng(0), [], [], 0.0
    for due_at in np.cumsum(draw.exponential(0.1, 300)).tolist():
        tokens, start_at = draw.uniform(500, 3000), max(start_at, due_at)
        while running and (running[0][0] < start_at or sum(n for _, n in running) + tokens > 150e3):
            start_at = max(start_at, heapq.heappop(running)[0])
        wait_ms, answer_ms = 1000 * (start_at - due_at) + 30 + tokens / 20, draw.uniform(15e3, 25e3)
        records.append(request(due_at, wait_ms, tokens, answer_ms=answer_ms))
        heapq.heappush(running, (due_at + (wait_ms + answer_ms) / 1000, tokens))
    assert [finding.cause for finding in diagnosed(records).findings] == ["queueing"]


@pytest.mark.parametrize(("connect_ms", "cause"), [(0.4, "server-overhead"), (400, "network")])
def test_a_handshake_tells_distance_from_overhead(connect_ms, cause):
    timings = ServerTimings(queue_ms=1, prefill_ms=50)
    records = [request(2 * n, 451, host="gpu:8000", server=timings) for n in range(1, 40)]
    records.append(
        request(0, 451 + connect_ms, 300, "gpu:8000", connect_ms=connect_ms, server=timings)
    )
    assert [finding.cause for finding in diagnosed(records).findings] == [cause]


def test_a_hosted_model_that_sleeps_is_a_cold_start():
    draw = np.random.default_rng(0)
    pauses_s = np.where(draw.random(80) < 0.2, 900, 10)
    waits_ms = 200 * draw.lognormal(0, 0.2, 80) + np.where(pauses_s > 10, 4000, 0)
    pairs = zip(np.cumsum(pauses_s).tolist(), waits_ms.tolist(), strict=True)
    records = [request(due_at, ms, host="api.together.xyz") for due_at, ms in pairs]
    assert diagnosed(records).findings[0].cause == "cold-start"


def turn(number, **traits):
    parts = [
        Fingerprint(f"messages[{n}]", 2000 if n == 0 else 200, f"{n:08}")
        for n in range(2 * number + 2)
    ]
    return {"fingerprints": parts, "traits": Traits(api="openai-chat", **traits)}


def test_a_new_cache_key_on_each_turn_is_named():
    records = [
        request(n, 600 + 100 * n, 550 + 100 * n, **turn(n, cache_scope=str(n))) for n in range(9)
    ]
    first = diagnosed(records).findings[0]
    assert first.cause == "unstable-prefix" and "cache_salt" in first.evidence


@pytest.mark.parametrize(("attempts", "prompts", "failed"), [
    ((0, 1, 0), (1, 1, 2), 0),
    ((None, None, None), (1, 1, 2), 0),
    ((0, 0, 0), (1, 1, 2), 1),  # The client says that it is a new call.
    ((None, None, None), (1, 1, 1), 1),  # A load tester's one prompt.
])  # fmt: skip
def test_only_a_retry_is_joined_to_a_failure(cli, tmp_path, attempts, prompts, failed):
    records = [request(3 * n, 100, **turn(prompts[n], attempt=attempts[n])) for n in range(3)]
    records[0].failure = Failure(FailureKind.RATE_LIMIT, "HTTP 429.", 429)
    records[0].ttft_ms = records[0].ttfv_ms = None
    (tmp_path / "r.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
    result = cli("report", "r.jsonl", "--json").json
    assert (result["requests"], result["failed"]) == (2 + failed, failed)
    assert failed or result["ttft_ms"]["p50"] == pytest.approx((3100 + 100) / 2)


def test_noise_is_rarely_a_finding():
    """Healthy conversations and one-off requests, with features that cost nothing."""
    flagged = 0
    for seed in range(60):
        draw, records, due_at = np.random.default_rng(seed), [], 0.0
        for n in range(draw.integers(8, 80)):
            due_at += draw.exponential(3) + 1
            features = ["schema"] if draw.random() < 0.4 else []
            wait_ms = (90 + (55 if n == 0 else 10)) * draw.lognormal(0, 0.35) + 400 * (
                draw.random() < 0.03
            )
            fields = (
                turn(n, features=features) if seed % 2 else {"traits": Traits(features=features)}
            )
            records.append(request(due_at, wait_ms, 550 + 100 * n, **fields))
        flagged += bool(diagnosed(records).findings)
    assert flagged <= 3
