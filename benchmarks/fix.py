"""`ttft fix` on real servers that were started badly, checked with the `openai` client.

    python -m benchmarks.fix llama-server            # or ollama, or vllm --vllm PATH
    python -m benchmarks.fix well-set --runs 10      # how often it keeps what is no gain
    python -m benchmarks.fix random --runs 30        # the starts that a random search needs

The check runs the bad start, the winner and the best settings that we know side by side, and gives
each the same requests in turn.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import openai

from benchmarks.cut_model import with_fewer_layers
from benchmarks.servers import THREADS, demo_folder, demo_gguf, free_port, serving, vllm_variables
from tests.support.processes import ttft
from ttft.workload.text import FreshText

TURNS, ANSWER_TOKENS, BURST = 7, 24, 4
SAME_GAIN_SHARE = 0.9


class Case(NamedTuple):
    workload: str
    bad: str  # Flags, after any variables.
    best: str


CASES = {
    "llama-server": [
        Case("chat", "--no-cache-prompt -fa off", "-fa on"),
        Case("documents", "-t 1 -ub 8 -ctk q8_0 -ctv q8_0", "-fa on"),
        Case("two chats", "-np 1 --cache-ram 0", "-fa on"),
    ],
    "ollama": [
        Case("chat", "OLLAMA_KEEP_ALIVE=0", "OLLAMA_FLASH_ATTENTION=1"),
        Case(
            "documents",
            "OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q4_0",
            "OLLAMA_FLASH_ATTENTION=0",
        ),
        Case("burst", "OLLAMA_NUM_PARALLEL=1", "OLLAMA_NUM_PARALLEL=4"),
    ],
    "vllm": [
        Case("chat", "--no-enable-prefix-caching", ""),
        Case("burst", "--max-num-seqs 1", ""),
        Case("documents", "--max-num-batched-tokens 16 --max-num-seqs 4", ""),
    ],
}
GRID = {
    "-t": ["1", THREADS, str(2 * int(THREADS))],
    "-ub": ["8", "32", "128", "512"],
    "-fa": ["on", "off"],
    "-ctk": ["f16", "q8_0", "q4_0"],
    "-np": ["1", "2", "4"],
    "--cache-ram": ["0", "8192"],
    "": ["--cache-prompt", "--no-cache-prompt"],
}


def waves_of(workload):
    """Prompts that are sent together, all new to any cache, and how many waves to leave out."""
    words = FreshText().words
    if workload in ("documents", "burst"):
        size, tokens = (BURST, 60) if workload == "burst" else (1, 600)
        asked = ([{"role": "user", "content": words(tokens)}] for _ in range(TURNS * size))
        return [[next(asked) for _ in range(size)] for _ in range(TURNS)], 1
    people = 2 if workload == "two chats" else 1
    histories = [[{"role": "system", "content": words(500)}] for _ in range(people)]
    waves = []
    for history in histories * (TURNS // people + 1):
        history.append({"role": "user", "content": words(50)})
        waves.append([list(history)])
        history.append({"role": "assistant", "content": words(10)})
    return waves, people


def wait_ms(client, messages):
    began_s, first_s = time.perf_counter(), None
    for chunk in client.chat.completions.create(
        model="demo", messages=messages, max_tokens=ANSWER_TOKENS, stream=True
    ):
        if first_s is None and chunk.choices and chunk.choices[0].delta.content:
            first_s = time.perf_counter()
    return 1000 * ((first_s or time.perf_counter()) - began_s)


def mean_waits_ms(urls, workload, laps=1, most_waves=None):
    clients = [openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) for url in urls]
    waits_ms = {client: [] for client in clients}
    with ThreadPoolExecutor(BURST) as pool:
        for _ in range(laps):
            waves, left_out = waves_of(workload)
            for number, wave in enumerate(waves[: most_waves and left_out + most_waves]):
                for client in clients if number % 2 else clients[::-1]:
                    time.sleep(0.2)  # The last server's threads still spin.
                    asked = [pool.submit(wait_ms, client, messages) for messages in wave]
                    measured = [each.result() for each in asked]
                    waits_ms[client] += measured if number >= left_out else []
    return [statistics.fmean(each) for each in waits_ms.values()]


class Program(NamedTuple):
    command: list
    environment: dict

    def with_settings(self, settings):
        words = shlex.split(settings)
        variables = dict(each.split("=") for each in words if "=" in each)
        return Program(
            self.command + [w for w in words if "=" not in w], self.environment | variables
        )

    def serving(self):
        port = free_port()
        if self.command[0] == "ollama":
            environment = self.environment | {"OLLAMA_HOST": f"127.0.0.1:{port}"}
            return serving(self.command, port, "/api/version", environment)
        command = [*self.command, "--host", "127.0.0.1", "--port", port]
        return serving(command, port, "/health", self.environment)


@contextmanager
def program_named(name, vllm, layers):
    with tempfile.TemporaryDirectory() as home:
        environment, gguf = os.environ | {"HOME": home}, demo_gguf()
        if layers:
            gguf = with_fewer_layers(gguf, layers, f"{home}/cut.gguf")
        if name == "vllm":
            flags = "--served-model-name demo --max-model-len 2048 --dtype float32 --enforce-eager"
            if layers:
                flags += f' --load-format dummy --hf-overrides {{"num_hidden_layers":{layers}}}'
            command = [vllm, "serve", demo_folder(), *flags.split()]
            yield Program(command, environment | vllm_variables())
        elif name == "ollama":
            program = Program(["ollama", "serve"], environment | {"OLLAMA_NO_CLOUD": "1"})
            (modelfile := Path(home, "Modelfile")).write_text(f"FROM {gguf}\n")
            with program.serving() as url:
                create = ["ollama", "create", "demo", "-f", modelfile]
                at = program.environment | {"OLLAMA_HOST": url}
                subprocess.run(create, env=at, check=True, capture_output=True)
            yield program
        else:
            yield Program(["llama-server", "-m", gguf], environment)


def fixed(program, workload, budget_s):
    """Returns the report, and the program with the winning settings."""
    waves, _ = waves_of(workload)
    bodies = [
        {"model": "demo", "messages": m, "max_tokens": ANSWER_TOKENS} for w in waves for m in w
    ]
    with tempfile.TemporaryDirectory() as folder:
        (like := Path(folder, "like.jsonl")).write_text("\n".join(map(json.dumps, bodies)))
        flags = ["--like", like, "--concurrency", len(waves[0]), "--budget", budget_s, "--json"]
        done = ttft(
            "fix", *flags, "--out", Path(folder, "out"), "--", *program.command,
            env=program.environment, timeout=2 * budget_s,
        )  # fmt: skip
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    for trial in report["trials"]:
        figures = [trial[key] for key in ("outcome", "before_ms", "after_ms", "requests", "note")]
        print("   ", trial["change"], *figures, flush=True)
    return report, Program(report["command"], program.environment | report["env"])


def checked(programs, workload, laps):
    """Programs that are the same are run once."""
    keys = [json.dumps(each, sort_keys=True) for each in programs]
    distinct = dict(zip(keys, programs, strict=True))
    with ExitStack() as stack:
        urls = [stack.enter_context(each.serving()) for each in distinct.values()]
        waits_ms = dict(zip(distinct, mean_waits_ms(urls, workload, laps), strict=True))
    return [waits_ms[key] for key in keys]


def bad_starts(program, cases, arguments):
    print("| Started with | Workload | Kept | Before | Fixed | Best | Share of the gain | Reported "
          "against checked | Starts | Time |")  # fmt: skip
    for case in cases:
        bad, best = program.with_settings(case.bad), program.with_settings(case.best)
        report, winner = fixed(bad, case.workload, arguments.budget)
        bad_ms, won_ms, best_ms = checked([bad, winner, best], case.workload, arguments.laps)
        gain_ms, reported_ms = bad_ms - won_ms, report["before_ms"] - report["after_ms"]
        error = f"{reported_ms / gain_ms - 1:+.0%}" if gain_ms else "-"
        kept = "; ".join(each["change"] for each in report["trials"] if each["kept"])
        print(
            f"| `{case.bad}` | {case.workload} | {kept} | {bad_ms:.0f} ms | {won_ms:.0f} ms | "
            f"{best_ms:.0f} ms | {gain_ms / (bad_ms - best_ms):.0%} | {error} | "
            f"{report['server_starts']} | {report['seconds']:.0f} s |",
            flush=True,
        )


def well_set(program, arguments):
    good = program.with_settings(CASES["llama-server"][0].best)
    false_gains = changed = 0
    for _ in range(arguments.runs):
        report, winner = fixed(good, "chat", arguments.budget)
        if report["confirmed"]:
            good_ms, won_ms = checked([good, winner], "chat", laps=4)
            print(f"    checked: {good_ms:.0f} ms to {won_ms:.0f} ms")
            changed += 1
            false_gains += won_ms >= good_ms
    print(
        f"Of {arguments.runs} runs, {changed} kept a change, and {false_gains} one that is no gain."
    )


def random_search(program, cases, arguments):
    """The share of random settings that reach the gain gives the starts to be expected."""
    rng = random.Random(0)
    for case in cases:
        bad, best = program.with_settings(case.bad), program.with_settings(case.best)
        bad_ms, best_ms = checked([bad, best], case.workload, laps=1)
        enough = (bad_ms - SAME_GAIN_SHARE * (bad_ms - best_ms)) / best_ms
        hits = 0
        with best.serving() as best_url:
            for _ in range(arguments.runs):
                settings = " ".join(f"{flag} {rng.choice(values)}" for flag, values in GRID.items())
                with program.with_settings(settings).serving() as url:
                    waits_ms = mean_waits_ms([url, best_url], case.workload, most_waves=1)
                hits += waits_ms[0] <= enough * waits_ms[1]
        print(f"| `{case.bad}` | {hits} of {arguments.runs} reach 90% of the gain |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*CASES, "well-set", "random"])
    parser.add_argument("--case", type=int, action="append", help="Only these, from 0.")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--budget", type=float, default=600)
    parser.add_argument("--layers", type=int, help="Keep only so many of the model's layers.")
    parser.add_argument("--laps", type=int, default=2)
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    name = arguments.what if arguments.what in CASES else "llama-server"
    cases = [CASES[name][number] for number in arguments.case or range(len(CASES[name]))]
    with program_named(name, arguments.vllm, arguments.layers) as program:
        if arguments.what == "well-set":
            well_set(program, arguments)
        elif arguments.what == "random":
            random_search(program, cases, arguments)
        else:
            bad_starts(program, cases, arguments)


if __name__ == "__main__":
    main()
