"""How near `simulate` comes to real servers, how quick it is, and whether `tune`'s advice holds.

python -m benchmarks.simulator ttft | llama | tune
python -m benchmarks.simulator speed MOONCAKE.jsonl
python -m benchmarks.simulator vllm RUN_FOLDER RUN_FOLDER    # LLMServingSim's examples
"""

import csv
import itertools
import json
import sys
import tempfile
import time
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from benchmarks import servers
from tests.support.processes import exported, ttft, ttft_json
from ttft.predict.machine import Wish, find_machine
from ttft.predict.physics import Rig
from ttft.predict.setup import default_setup
from ttft.predict.simulation import simulate
from ttft.workload.lengths import Length
from ttft.workload.load import Load
from ttft.workload.turns import Job, Turn

SHAPE = "--input-tokens 32-96 --output-tokens 2-6"


def errors(real, predicted):
    return ", ".join(
        f"{name} {real[name]:,.0f} ms ({predicted[name] / real[name] - 1:+.0%})" for name in real
    )


def percentiles(path):
    waits_ms = [row["ttft_ms"] for row in exported(path)]
    return dict(zip(("p50", "p95"), np.percentile(waits_ms, [50, 95]), strict=True))


def against(start_server):
    """At a load of 100%, a server that took one request at a time would always be busy.

    A profile is taken before each load, and each predicts all three: they differ as the host does.
    """
    folder = Path("ttft-runs") / start_server.__name__  # Kept, for `ttft compare`.
    shares, full_rate = (0.3, 0.6, 0.85), None
    with start_server(servers.demo_gguf()) as url:
        for share in shares:
            ttft_json("doctor", url, "--out", profile := folder / f"doctor-{share}")
            flags = ("--profile", profile, *SHAPE.split(), "--out", folder / "alone")
            full_rate = full_rate or ttft_json("simulate", *flags)["requests_per_s"]
            load = f"{SHAPE} --rate {share * full_rate:.3f} --requests 300".split()
            ttft_json("bench", url, *load, "--out", folder / f"real-{share}", timeout=900)
    for share, taken_at in itertools.product(shares, shares):
        real, simulated = folder / f"real-{share}", folder / f"simulated-{share}-{taken_at}"
        # The same arrivals, and the lengths that the server counted.
        flags = ("--profile", folder / f"doctor-{taken_at}", "--trace", real, "--out", simulated)
        ranges_ms = ttft_json("simulate", *flags)["ttft_range_ms"]
        print(f"{share:.0%}, profile {taken_at}:", errors(*map(percentiles, (real, simulated))))
        for name, real_ms in percentiles(real).items():
            low_ms, high_ms = ranges_ms[name]
            is_within = low_ms <= real_ms <= (high_ms or real_ms)
            print(f"  {name} is {'within' if is_within else 'outside'} {ranges_ms[name]}")


def tune():
    load = "--input-tokens 100-400 --output-tokens 32 --rate 0.4 --requests 50 --seed 1"
    flags = (*load.split(), "--slo", "ttft.p95<4s,itl.p99<150ms")
    gguf = servers.demo_gguf()

    def real(server_flags):
        with servers.ttft_serve(gguf, server_flags) as url:
            done = ttft("bench", url, *flags, "--out", f"{folder}/run", "--json")
        result = json.loads(done.stdout)
        return (
            f"{result['ttft_ms']['p95']:.0f} and {result['itl_ms']['p99']:.0f} ms, {result['slo']}"
        )

    with tempfile.TemporaryDirectory() as folder:
        with servers.ttft_serve(gguf) as url:
            ttft_json("doctor", url, "--out", folder)
        # It exits with 1 on a machine that is too slow for the limits, and still gives its best.
        done = ttft("tune", "--profile", folder, *flags, "--max-workers", 1, "--json")
        advice = json.loads(done.stdout)
        print(advice["verdict"], flush=True)
        for trial in (advice["start"], advice["best"]):
            predicted = f"{trial['ttft_ms']:.0f} and {trial['itl_ms']:.0f} ms"
            print(f"{trial['flags']}: predicted {predicted}; real {real(trial['flags'])}")


def speed(trace):
    for flags in (
        "--model Llama-3.1-8B --hardware H100-SXM --rate 5 --duration 3600",
        "--model Llama-3.1-8B --hardware L40S --rate 5 --duration 3600",
        *(
            f"--model Llama-3.1-8B --hardware L40S --trace {trace} --time-scale 0.1 "
            f"--replicas 64 --routing {routing}"
            for routing in ("first-token", "round-robin")
        ),
    ):
        with tempfile.TemporaryDirectory() as folder:
            started_s = time.monotonic()
            result = ttft_json("simulate", *flags.split(), "--out", f"{folder}/run")
            took_s, rows = time.monotonic() - started_s, exported(f"{folder}/run")
        cached = sum(r["cached_tokens"] for r in rows) / sum(r["input_tokens"] for r in rows)
        print(
            f"{flags}: {took_s:.1f} s for {len(rows):,}, {cached:.0%} cached, {result['ttft_ms']}"
        )


@dataclass(frozen=True)
class Scaled(Rig):
    """An estimate whose steps take a multiple of their time: one for prompts, one for answers."""

    scales: tuple = (1, 1)

    def step_ms(self, spans):
        return super().step_ms(spans) * self.scales[all(count == 1 for _, count in spans)]


class VllmRun:
    def __init__(self, folder):
        self.name, folder = Path(folder).name, Path(folder)
        settings = json.loads((folder / "meta.json").read_text())["engine_kwargs"]
        rows = list(map(json.loads, (folder / "requests.jsonl").read_text().splitlines()))
        wish = Wish("RTX-PRO-6000", settings["model"], devices=settings["tensor_parallel_size"])
        self.machine = find_machine(wish, 0)
        self.setup = replace(
            default_setup(self.machine),
            slots=settings["max_num_seqs"],
            batch_tokens=settings["max_num_batched_tokens"],
        )
        self.rows = sorted(rows, key=lambda row: row["queued_ts"])
        self.real = self.figures(
            [1000 * (row["first_token_ts"] - row["queued_ts"]) for row in rows],
            [
                1000 * (r["last_token_ts"] - r["first_token_ts"]) / (r["output_toks"] - 1)
                for r in rows
            ],
        )
        seconds = csv.DictReader((folder / "timeseries.csv").read_text().splitlines())
        computed = sum(float(second["prompt_throughput"]) for second in seconds)
        self.cached_share = max(1 - computed / sum(row["input_toks"] for row in rows), 0)

    @staticmethod
    def figures(waits_ms, gaps_ms):
        p50, p95 = np.percentile(waits_ms, [50, 95])
        return {"mean": np.mean(waits_ms), "p50": p50, "p95": p95, "gap": np.mean(gaps_ms)}

    def predict(self, scales, cached_share):
        """Hits are not recorded by request, so every prompt gets the same share."""
        jobs = []
        for row in self.rows:
            blocks = ((0, round(cached_share * row["input_toks"])),)
            turn = Turn(row["input_toks"], row["output_toks"], blocks)
            jobs.append(Job((turn,), row["queued_ts"] - self.rows[0]["queued_ts"]))
        unused, records = Length.parse("1", ""), []
        settings = {each.name: getattr(self.machine.rig, each.name) for each in fields(Rig)}
        machine = replace(self.machine, pace=Scaled(**settings, scales=tuple(scales)))
        simulate(Load(unused, unused, given=tuple(jobs)), machine, self.setup, records.append)
        return self.figures([r.ttft_ms for r in records], [r.itl_ms for r in records])

    def fit(self):
        def misfit(logs):
            predicted = self.predict(np.exp(logs), self.cached_share)
            return np.log([predicted[name] / self.real[name] for name in self.real])

        logs = np.zeros(2)
        for _ in range(3):
            here = misfit(logs)
            slopes = np.array([misfit(logs + nudge) - here for nudge in 0.05 * np.eye(2)]).T / 0.05
            logs -= np.linalg.lstsq(np.vstack([slopes, 0.1 * np.eye(2)]), np.r_[here, 0.1 * logs])[
                0
            ]
        return np.exp(logs)


def vllm(*folders):
    runs = list(map(VllmRun, folders))
    for fitted, other in (runs, runs[::-1]):
        scales = fitted.fit()
        print(f"{other.name}, {other.cached_share:.0%} cached")
        for name, used in (
            ("unfitted", (1, 1)),
            (f"fitted on the other {scales.round(2)}", scales),
        ):
            print(f"  {name}:", errors(other.real, other.predict(used, fitted.cached_share)))


if __name__ == "__main__":
    parts = {
        "ttft": lambda: against(servers.ttft_serve),
        "llama": lambda: against(servers.llama_server),
        **{part.__name__: part for part in (tune, speed, vllm)},
    }
    parts[sys.argv[1]](*sys.argv[2:])
