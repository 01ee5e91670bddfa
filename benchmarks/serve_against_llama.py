"""ttft serve beside llama-server, on the same GGUF, threads and requests.

    python -m benchmarks.serve_against_llama [--seeds 3] [--kernels NAME] [--only WORKLOAD...]
    python -m benchmarks.serve_against_llama --search    # one seed of each candidate set of flags

Servers take turns at each workload, so that the machine's drift falls on all of them.
"""

import argparse
import tempfile
from contextlib import ExitStack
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

WORKLOADS = {
    **{f"idle-{n}": partial(idle, tokens=n, count=c) for n, c in ((32, 7), (512, 3), (2048, 1))},
    **{workload.__name__: workload for workload in (decoding, mixed, burst, conversations)},
}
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


def one_seed(gguf, seed, names, kernels):
    """Each server's figures. All stay up and take turns, as idle ones use no CPU."""
    figures = [{}, {}, {}]
    with tempfile.TemporaryDirectory() as folder:
        starters = (
            partial(servers.ttft_serve, gguf, f"--cache-dir {folder} --kernels {kernels}"),
            partial(servers.llama_server, gguf),
            partial(servers.llama_server, gguf, TUNED),
        )
        with ExitStack() as stack:
            urls = [stack.enter_context(start()) for start in starters]
            for workload in (WORKLOADS[name] for name in names if name != "restart"):
                for own, url in zip(figures, urls, strict=True):
                    own |= measure(workload, url, seed)
        for own, start in zip(figures, starters, strict=True) if "restart" in names else ():
            own |= after_restart(start, seed)
    return figures


def show(name, figures):
    print(f"{name}:", "; ".join(f"{k} {v:.4g}" for k, v in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[*WORKLOADS, "restart"])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--search", action="store_true")
    arguments, gguf = parser.parse_args(), servers.demo_gguf()
    if arguments.search:
        for flags in CANDIDATES:
            start = partial(servers.llama_server, gguf, flags)
            show(flags, figures_of(start, 0, (decoding, mixed, burst)))
        return
    runs = []
    for seed in range(arguments.seeds):  # Each takes minutes, so an interrupted run shows its part.
        runs.append(one_seed(gguf, seed, arguments.only, arguments.kernels))
        for name, figures in zip(("ttft serve", "llama-server", TUNED), runs[-1], strict=True):
            show(f"seed {seed}, {name}", figures)
    ours, defaults, tuned = map(medians, zip(*runs, strict=True))
    print(f"| Figure | ttft serve | Defaults | `{TUNED}` | The better of those, over ours |")
    for name, value in ours.items():
        ratio = min(defaults[name], tuned[name]) / value
        print(
            f"| {name} | {value:,.1f} | {defaults[name]:,.1f} | {tuned[name]:,.1f} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    main()
