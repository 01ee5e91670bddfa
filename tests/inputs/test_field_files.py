"""What other tools' figures mean, where their names mislead."""

import json

import numpy as np
import pytest

from tests.inputs.test_formats import span
from ttft.inputs.sources import load


@pytest.fixture
def read(tmp_path):
    def table(content):
        text = content if isinstance(content, str) else json.dumps(content)
        (path := tmp_path / "file").write_text(text)
        return load([path]).table

    return table


def first_row(table, *names):
    return [None if np.isnan(value := table[name][0]) else round(float(value)) for name in names]


def vllm_bench(rate):
    lists = {"ttfts": [0.05], "itls": [[0.1]], "start_times": [1002.0], "queue_times": [2.0]}
    return {"request_rate": rate, "max_concurrency": 4, **lists}


def guidellm(**strategy):
    row = {
        "request_start_time": 1002.0,
        "time_to_first_token_ms": 50,
        "request_latency": 0.15,
        "info": {"timings": {"targeted_start": 1000.0}},
    }
    return {"benchmarks": [{"config": {"strategy": strategy}, "requests": {"successful": [row]}}]}


AIPERF = {
    "metadata": {"x_request_id": "a", "credit_issued_ns": 1000e9, "request_start_ns": 1002e9},
    "metrics": {
        "time_to_first_token": {"value": 50, "unit": "ms"},
        "request_latency": {"value": 150, "unit": "ms"},
    },
}


@pytest.mark.parametrize(
    ("result", "wanted"),
    [
        (vllm_bench(10), [1000, 2000, 2050, 2150, 4]),
        (vllm_bench("inf"), [1002, None, 50, 150, 4]),
        (guidellm(type_="poisson"), [1000, 2000, 2050, 2150, None]),
        (guidellm(type_="throughput"), [1002, None, 50, 150, None]),
        (guidellm(type_="concurrent", streams=4), [1002, None, 50, 150, 4]),
        (AIPERF, [1000, 2000, 2050, 2150, None]),
    ],
)
def test_a_wait_in_the_load_tester_counts_if_the_request_had_a_time_to_go(read, result, wanted):
    names = ("due_at", "send_lag_ms", "ttft_ms", "e2e_ms", "concurrency")
    assert first_row(read(result), *names) == wanted


@pytest.mark.parametrize(
    ("headings", "miss", "hit"),
    [
        ("concurrency,cache_mode", "cold", "warm"),
        ("In flight,Cache", "MISS", "HIT"),
        ("users,cached", "false", "True"),
        ("vus,cache_status", "not cached", "cache_hit"),
        ("clients,cache_hit", "0", "1"),
    ],
)
def test_a_table_tells_its_concurrency_and_what_was_cached(read, headings, miss, hit):
    table = read(f"ttft_ms,{headings}\n" + f"900,1,{miss}\n50,8,{hit}\n70,8,\n" * 4)
    assert table["concurrency"][:3].tolist() == [1, 8, 8]
    np.testing.assert_equal(table["cache_hit"][:3], [0, 1, np.nan])
    assert table.names_after("tag:") == headings.split(",")


SCHEDULER = span("Scheduler [TP 0]", "Req", 4, 1000)
WAITING = span("prefill_waiting", SCHEDULER["name"], 4, 739)
FORWARD = span("prefill_forward", SCHEDULER["name"], 739, 841)


@pytest.mark.parametrize(
    ("latencies_s", "inner", "wanted"),
    [
        pytest.param({}, [], [None, None], id="SGLang"),
        pytest.param({}, [SCHEDULER, WAITING, FORWARD], [735, 102], id="SGLang with spans"),
        pytest.param({}, [SCHEDULER, FORWARD], [735, 102], id="only its prefill's span"),
        pytest.param({"time_in_queue": 0.735}, [], [735, 102], id="parts that overlap"),
        pytest.param(
            {"time_in_queue": 0.735, "time_in_model_prefill": 0.1}, [], [735, 100], id="vLLM"
        ),
    ],
)
def test_a_servers_prefill_never_includes_its_queue(read, latencies_s, inner, wanted):
    latencies_s = {"time_to_first_token": 0.841, "time_in_model_prefill": 0.837} | latencies_s
    values = {f"gen_ai.latency.{name}": value for name, value in latencies_s.items()}
    values["gen_ai.usage.cached_tokens"] = 1500
    attributes = [{"key": key, "value": {"doubleValue": value}} for key, value in values.items()]
    spans = [span("Req", "", 0, 1000, attributes=attributes), *inner]
    table = read({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
    assert first_row(table, "queue_ms", "prefill_ms", "cached_tokens") == [*wanted, 1500]
