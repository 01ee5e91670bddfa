"""The doctor against planted faults. The truth server mostly sleeps, so cases run side by side."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.planted_faults import CASES, HEALTHY
from benchmarks.servers import nginx
from tests.support.charts import assert_doctor_charts_agree
from tests.support.processes import TTFT, truth_server, ttft, ttft_json
from tests.support.scripted import chat_stream, models, scripted

MORE_CASES = {
    "jitter": (f"{HEALTHY} --jitter-ms 15", ""),
    "429": (f"{HEALTHY} --max-in-flight 3", ""),
    "capped": (HEALTHY, "--max-in-flight 4 --max-total-tokens 30000"),
    "small context": (f"{HEALTHY} --context 900", ""),
    "cache minimum": (f"{HEALTHY} --min-cached-words 4096", ""),
    "tiny budget": ("--per-prompt-token-us 3300 --prefix-cache", "--budget 4"),
}
FAST = "--ttft-ms 10 --itl-ms 5 --per-prompt-token-us 20 --prefix-cache"


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    cases = CASES | MORE_CASES
    folders = {name: tmp_path_factory.mktemp("doctor") for name in cases}

    def examine(name):
        server_flags, doctor_flags = cases[name][:2]
        with truth_server(server_flags) as truth:
            arguments = ("--budget", 40, "--out", folders[name], *doctor_flags.split())
            result = ttft_json("doctor", truth.url, *arguments)
        probes = {probe["probe"]: probe for probe in result["probes"]}
        return result | {"log": truth.log, "folder": folders[name], "probes": probes}

    with ThreadPoolExecutor(11) as pool:
        return dict(zip(cases, pool.map(examine, cases), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_planted_fault_is_the_first_finding(examined, name):
    _, _, cause, gain_ms = CASES[name]
    findings = examined[name]["findings"]
    assert [finding["cause"] for finding in findings[:1]] == ([cause] if cause else [])
    if gain_ms:
        assert findings[0]["gain_ms"] == pytest.approx(gain_ms, rel=0.3)


@pytest.mark.parametrize("name", CASES)
def test_the_charts_plot_what_was_recorded(examined, name):
    assert_doctor_charts_agree(examined[name]["folder"] / "records.jsonl")


def test_the_profile_recovers_the_servers_settings(examined):
    profile = examined["healthy"]["profile"]
    assert profile["prefill_tokens_per_s"] == pytest.approx(5000, rel=0.1)
    assert profile["floor_ms"] == pytest.approx(100, rel=0.3)
    assert (profile["prefix_cache"], profile["parallel_prefills"]) == (True, None)
    assert examined["2 slots"]["profile"]["parallel_prefills"] == 2
    assert examined["2 slots"]["profile"]["slots"] is None
    assert examined["2 slots, held"]["profile"]["slots"] == 2
    assert examined["no cache, no counts"]["profile"]["prefix_cache"] is False
    assert json.loads((examined["healthy"]["folder"] / "profile.json").read_text()) == profile


@pytest.mark.parametrize(
    ("name", "phases_ms"),
    [
        ("healthy", {"server floor": 100, "prefill": 500 * 0.2}),
        ("no cache", {"server floor": 100, "prefill": 2000 * 0.2}),
    ],
)
def test_the_waterfall_is_the_servers_own_account(examined, name, phases_ms):
    """The server is set to a floor of 100 ms, and 0.2 ms for each token that it computes."""
    result = examined[name]
    shown_ms = {phase["name"]: phase["ms"] for phase in result["waterfall"]}
    assert {phase: shown_ms[phase] for phase in phases_ms} == pytest.approx(phases_ms, rel=0.3)
    assert result["reference_ttfv_ms"] == pytest.approx(sum(phases_ms.values()), rel=0.2)
    assert sum(shown_ms.values()) == pytest.approx(sum(phases_ms.values()), rel=0.2)


def test_jitter_is_no_finding(examined):
    assert examined["jitter"]["findings"] == []


def most_at_once(log):
    spans = [(r["arrival_mono"], r["arrival_mono"] + (r["total_ms"] or 0) / 1000) for r in log]
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


def test_caps_hold(examined):
    log = examined["capped"]["log"]
    assert most_at_once(log) == 4
    assert sum(record["prompt_words"] + record["tokens"] for record in log) <= 30_000


def test_ramping_stops_at_a_429(examined):
    result = examined["429"]
    records = (result["folder"] / "records.jsonl").read_text()
    assert records.count('"rate-limit"') == 1
    assert any("429" in probe["summary"] for probe in result["probes"].values())


def test_probes_shrink_to_the_context(examined):
    result = examined["small context"]
    assert result["profile"]["prefix_cache"] is True
    assert result["reference"]["input_tokens"] <= 900
    assert any("does not fit" in warning for warning in result["warnings"])


def test_the_cache_probe_exceeds_a_providers_minimum(examined):
    assert examined["cache minimum"]["profile"]["prefix_cache"] is True
    assert "too short" in examined["cache minimum"]["probes"]["prefix cache"]["summary"]


def test_what_did_not_fit_is_reported(examined):
    result = examined["tiny budget"]
    assert any("did not fit the budget" in probe["summary"] for probe in result["probes"].values())
    assert result["log"][-1]["arrival_mono"] - result["log"][0]["arrival_mono"] < 4


def test_the_report_is_a_function_of_the_records(examined):
    result = examined["no cache"]
    assert ttft_json("report", result["folder"])["findings"] == result["findings"]
    for name in ("no cache", "buffering", "2 slots, held"):
        text = ttft("report", examined[name]["folder"], env=os.environ | {"COLUMNS": "200"}).stdout
        prose = [line for line in text.splitlines() if not line.startswith("  ttft fix ")]
        assert "Fix:" in text and max(map(len, prose)) <= 80  # A command is kept whole, to paste.


def test_ctrl_c_reports_what_was_measured(tmp_path):
    with truth_server(f"{FAST} --buffer --itl-ms 10") as truth:
        command = [*TTFT, "doctor", truth.url, "--json", "--out", tmp_path]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stderr if "prompt length" in line)
            process.send_signal(signal.SIGINT)
            result = json.loads(process.communicate(timeout=30)[0])
    assert result["findings"][0]["cause"] == "buffering"
    assert "interrupted" in result["probes"][-1]["summary"]
    assert (tmp_path / "report.html").exists()


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_nginx_is_found_and_its_fix_works(cli):
    holding = "gzip on; gzip_types text/event-stream;"
    with truth_server(FAST) as truth:
        with nginx(truth.url, holding) as url:
            finding = cli("doctor", url, "--json", "--budget", 8).json["findings"][0]
        assert finding["cause"] == "buffering"
        with nginx(truth.url, holding + re.search("`(.*?)`", finding["fix"])[1]) as url:
            assert cli("doctor", url, "--json", "--budget", 8).json["findings"] == []


@pytest.mark.parametrize(
    ("owner", "flag"),
    [
        ("llamacpp", "--cache-prompt"),
        ("vllm", "--enable-prefix-caching"),
        ("sglang", "--disable-radix-cache"),
    ],
)
def test_the_fix_names_the_servers_own_flag(cli, owner, flag):
    with truth_server(f"--owner {owner} --ttft-ms 5 --itl-ms 1 --per-prompt-token-us 60") as truth:
        finding = cli("doctor", truth.url, "--json", "--budget", 4, "--target", 50).json[
            "findings"
        ][0]
    assert finding["cause"] == "no-prefix-cache" and flag in finding["fix"]


def test_a_host_that_speeds_up_is_no_batch_wait(cli):
    in_flight, had_company = threading.Semaphore(), threading.Event()

    def answer(_):
        if is_alone := in_flight.acquire(blocking=False):
            had_company.wait(0.15)
            in_flight.release()
        if not is_alone:
            had_company.set()
        return chat_stream()

    with scripted({"/v1/models": models("m"), "/v1/chat/completions": answer}) as (url, _):
        flags = ("--json", "--target", 50, "--shared-tokens", 0)
        findings = cli("doctor", url, *flags).json["findings"]
    assert had_company.is_set() and "batch-wait" not in [each["cause"] for each in findings]


def test_ollama_tells_of_layers_on_the_cpu_and_of_its_context(cli):
    loaded = {"name": "m", "size": 100, "size_vram": 60, "context_length": 512}
    routes = {
        "/v1/models": models("m"),
        "/api/version": (200, {}, {"version": "0.24.0"}),
        "/api/ps": (200, {}, {"models": [loaded]}),
        "/v1/chat/completions": chat_stream(),
    }
    with scripted(routes) as (url, seen):
        findings = cli("doctor", f"{url}/v1", "--json", "--target", 0.001).json["findings"]
    by_cause = {finding["cause"]: finding for finding in findings}
    assert "40%" in by_cause["cpu-offload"]["evidence"]
    assert "OLLAMA_CONTEXT_LENGTH=4096" in by_cause["context-truncated"]["fix"]
    assert not any("num_ctx" in json.dumps(request.body) for request in seen)
