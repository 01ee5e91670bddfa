"""ttft's error, CPU and memory beside other load testers', against the truth server's log.

    python -m benchmarks.load_testers [--aiperf PATH] [--guidellm PATH] [--only NAME]

Each client is pinned to one core and the server to another. Peers are named by their executables,
each in an environment of its own. Linux only.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.servers import demo_folder
from tests.support.processes import TTFT, exported, truth_server

# Name: streams, or else requests a second; and the requests in all.
LOADS = {
    "256 streams": (256, None, 2048),
    "200/s": (None, 200, 2000),
    "1,024 streams": (1024, None, 6144),
    "1,024 streams, 10x as long": (1024, None, 61440),
}
INPUT_TOKENS, OUTPUT_TOKENS = 128, 64
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def ttft_command(_, url, load, tokenizer):
    streams, rate, requests = load
    pace = f"--concurrency {streams}" if streams else f"--rate {rate}"
    return [
        *TTFT,
        *f"bench {url} {pace} --requests {requests} --out run.jsonl --json".split(),
        *f"--input-tokens {INPUT_TOKENS} --output-tokens {OUTPUT_TOKENS}".split(),
    ]


def aiperf_command(path, url, load, tokenizer):
    streams, rate, requests = load
    pace = f"--concurrency {streams}" if streams else f"--request-rate {rate}"
    return (
        f"{path} profile --model truth --url {url} --endpoint-type chat --streaming {pace} "
        f"--request-count {requests} --isl {INPUT_TOKENS} --osl {OUTPUT_TOKENS} --ui none "
        f"--tokenizer {tokenizer} --artifact-dir . --no-gpu-telemetry --no-server-metrics"
    ).split()


def guidellm_command(path, url, load, tokenizer):
    streams, rate, requests = load
    pace = f"concurrent,streams={streams}" if streams else f"poisson,rate={rate}"
    return (
        f"{path} run --backend kind=openai_http,target={url},model=truth --profile kind={pace} "
        f"--constraint kind=max_requests,count={requests} --constraint "
        "kind=max_duration,seconds=40 "
        f"--data kind=synthetic_text,prompt_tokens={INPUT_TOKENS},output_tokens={OUTPUT_TOKENS} "
        f"--tokenizer kind=hf_auto,model={tokenizer} --output kind=json,path=run.json "
        "--disable-console"
    ).split()


def true_ms(entry):
    return (entry["read_lag_ms"] or 0) + entry["first_token_ms"]


def ttft_errors(folder, log):
    """Percentiles of the differences, request by request; and p99 of the send lag."""
    by_id, rows = {entry["request_id"]: entry for entry in log}, exported(folder / "run.jsonl")
    errors = [abs(row["ttft_ms"] - row["send_lag_ms"] - true_ms(by_id[row["id"]])) for row in rows]
    if marked := sum(row["ttft_is_upper_bound"] for row in rows):
        exact = [ms for ms, row in zip(errors, rows, strict=True) if not row["ttft_is_upper_bound"]]
        print(f"{marked} marked as upper bounds; others' p99 error {np.percentile(exact, 99):.4g}")
    return *np.percentile(errors, [50, 99]), np.percentile([row["send_lag_ms"] for row in rows], 99)


def peer_errors(p50_ms, p99_ms, log):
    """Differences of the percentiles, which is kinder to a peer."""
    truth = np.percentile([true_ms(entry) for entry in log if entry["first_token_ms"]], [50, 99])
    return *np.abs([p50_ms, p99_ms] - truth), np.nan


def aiperf_errors(folder, log):
    ttft = json.loads((folder / "profile_export_aiperf.json").read_text())["time_to_first_token"]
    return peer_errors(ttft["p50"], ttft["p99"], log)


def guidellm_errors(folder, log):
    metrics = json.loads((folder / "run.json").read_text())["benchmarks"][0]["metrics"]
    ttft = metrics["time_to_first_token_ms"]["successful"]["percentiles"]
    return peer_errors(ttft["p50"], ttft["p99"], log)


def streams_held(log):
    """The median number open at the server, over the middle of the run."""
    starts = np.sort([entry["arrival_mono"] for entry in log])
    ends = np.sort([e["arrival_mono"] + (e["total_ms"] or 1e9) / 1000 for e in log])
    moments = np.linspace(*np.percentile(starts, [25, 75]), 200)
    return np.median(np.searchsorted(starts, moments) - np.searchsorted(ends, moments))


def wait_for(process):
    """Its resource usage and peak memory. `ru_maxrss` would include this process's own."""
    peak_kb = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak_kb = max([peak_kb, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
        time.sleep(0.05)
    process.returncode = ended[1]
    return ended[2], peak_kb / 1024


def measure(client_core, server_core, make_command, read_errors):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            truth_server(launcher=("taskset", "-c", server_core)) as truth,
            (folder / "log").open("w") as output,
        ):
            launched_s = time.monotonic()
            command = ["taskset", "-c", client_core, *make_command(truth.url)]
            process = subprocess.Popen(
                command, cwd=folder, env=os.environ | NO_TELEMETRY, stdout=output, stderr=output
            )
            usage, memory_mb = wait_for(process)
        assert process.returncode == 0, (folder / "log").read_text()[-2000:]
        p50_ms, p99_ms, lag_ms = read_errors(folder, truth.log)
    return {
        "p50 error ms": p50_ms,
        "p99 error ms": p99_ms,
        "streams held": streams_held(truth.log),
        "CPU ms a request": 1000 * (usage.ru_utime + usage.ru_stime) / len(truth.log),
        "launch s": truth.log[0]["arrival_mono"] - launched_s,
        "main process MB": memory_mb,
        "p99 send lag ms": lag_ms,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--aiperf", "--guidellm", "--only"):
        parser.add_argument(flag)
    arguments = parser.parse_args()
    tokenizer = demo_folder()
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
    clients = {
        "ttft": ("ttft", ttft_command, ttft_errors),
        "aiperf": (arguments.aiperf, aiperf_command, aiperf_errors),
        "guidellm": (arguments.guidellm, guidellm_command, guidellm_errors),
    }
    for load_name in [arguments.only] if arguments.only else LOADS:
        cpu_ms = {}
        for name, (path, command, errors) in clients.items():
            if path and (name == "ttft" or "10x" not in load_name):
                make = functools.partial(command, path, load=LOADS[load_name], tokenizer=tokenizer)
                figures = measure(*cores, make, errors)
                cpu_ms[name] = figures["CPU ms a request"]
                print(
                    f"{load_name}, {name}:",
                    ", ".join(f"{k} {v:.4g}" for k, v in figures.items()),
                    flush=True,
                )
        if len(cpu_ms) > 1:
            print(f"  CPU against the better peer: {cpu_ms.pop('ttft') / min(cpu_ms.values()):.2f}")


if __name__ == "__main__":
    main()
