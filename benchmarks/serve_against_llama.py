"""ttft serve beside llama-server, on the same GGUF, threads and requests.

    python -m benchmarks.serve_against_llama [--seeds 3]
    python -m benchmarks.serve_against_llama --search    # one seed of each candidate set of flags

Servers take turns within each seed, so that the machine's drift falls on all of them.
"""

import argparse
import tempfile
from functools import partial

from benchmarks import servers
from benchmarks.serve_workloads import (
    after_restart,
    burst,
    conversations,
    decoding,
    idle,
    measure,
    medians,
    mixed,
)

TUNED = "-np 1"
# Flash attention and BLAS stay on: llama-bench shows prefill to be slower without either.
CANDIDATES = (
    "-np 1",
    "-np 2 -b 256 -ub 256",
    "-np 4 -kvu -b 128 -ub 128",
    "-np 12 -kvu -b 128 -ub 128 -fa on",
)


def figures_of(start_server, seed, workloads):
    figures = {}
    with start_server() as url:
        for workload in workloads:
            figures |= measure(workload, url, seed)
    return figures


def one_seed(start_server, seed):
    figures = figures_of(start_server, seed, (idle, decoding, mixed, burst, conversations))
    return figures | after_restart(start_server, seed)


def show(name, figures):
    print(f"{name}:", "; ".join(f"{k} {v:.4g}" for k, v in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--search", action="store_true")
    arguments, gguf = parser.parse_args(), servers.demo_gguf()
    if arguments.search:
        for flags in CANDIDATES:
            start = partial(servers.llama_server, gguf, flags)
            show(flags, figures_of(start, 0, (decoding, mixed, burst)))
        return
    runs = {"ttft serve": [], "defaults": [], "tuned": []}
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            starters = (
                partial(servers.ttft_serve, gguf, f"--cache-dir {folder}"),
                partial(servers.llama_server, gguf),
                partial(servers.llama_server, gguf, TUNED),
            )
            for name, start in zip(runs, starters, strict=True):
                runs[name].append(one_seed(start, seed))
                show(f"seed {seed}, {name}", runs[name][-1])
    ours, defaults, tuned = map(medians, runs.values())
    print(f"| Figure | ttft serve | Defaults | `{TUNED}` | The better of those, over ours |")
    for name, value in ours.items():
        ratio = min(defaults[name], tuned[name]) / value
        print(
            f"| {name} | {value:,.1f} | {defaults[name]:,.1f} | {tuned[name]:,.1f} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    main()
