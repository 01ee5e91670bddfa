"""The embedded engine's tuned kernels on an idle CPU, beside llama-server and its own llama.cpp.

    python -m benchmarks.kernels [--size 135M] [--quantize q8_0] [--genai PYTHON] [PART...]

All servers get the same GGUF and threads, stay up, and take turns request by request.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.serve_workloads import after_cached, decoding, idle, measure
from tests.support.float_model import float_logits, mean_divergence
from tests.support.logits import logits_along
from tests.support.processes import ttft
from ttft.engine.backends import backend_of
from ttft.engine.backends.openvino.shape import ModelSizes
from ttft.engine.gguf_file import GgufFile
from ttft.engine.kernel_choice import choose_kernels
from ttft.engine.settings import EngineSettings, Kernels

OURS, OWN_LLAMA, LLAMA_SERVER = "ttft", "--kernels llama", "llama-server"
_TEXT = Path(__file__).parents[1] / "docs" / "proxy.md"
_KL_TOKENS, _KL_STRIDE = 2000, 20
# It times a prompt of so many tokens for each number that it reads.
_GENAI = """
import random, sys, time
sys.modules["openvino.tools.ovc"] = None
import numpy, openvino, openvino_genai
pipeline = openvino_genai.LLMPipeline(
    sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]), ATTENTION_BACKEND="PA"
)
for line in sys.stdin:
    tokens = openvino.Tensor(numpy.array([random.choices(range(99, 9999), k=int(line))]))
    began_s = time.perf_counter()
    pipeline.generate(tokens, max_new_tokens=1)
    print(1000 * (time.perf_counter() - began_s), flush=True)
"""


def starters(gguf):
    return {
        OURS: partial(servers.ttft_serve, gguf),
        OWN_LLAMA: partial(servers.ttft_serve, gguf, "--kernels llama"),
        LLAMA_SERVER: partial(servers.llama_server, gguf, servers.BEST_LLAMA_FLAGS),
    }


@contextmanager
def running(gguf, *names):
    with ExitStack() as stack:
        yield {name: stack.enter_context(starters(gguf)[name]()) for name in names}


def in_turns(askers, rounds):
    """Each asker takes a seed, and returns its figures by name. Returns their medians."""
    figures = {}
    for seed in range(rounds):
        for name, ask in askers.items():
            time.sleep(0.3)  # The last one's threads still spin.
            for label, value in ask(seed).items():
                figures.setdefault(label, {}).setdefault(name, []).append(value)
    for label, by_name in figures.items():
        show(label, {name: statistics.median(values) for name, values in by_name.items()})


def show(label, by_name):
    ours = by_name[OURS]
    others = (f"{n} {v:,.1f} ({v / ours:.2f} times ours)" for n, v in by_name.items() if n != OURS)
    print(f"{label}: {OURS} {ours:,.1f}", *others, sep="; ", flush=True)


def limit_ms(gguf, tokens):
    """What the model's multiplications would take at the rate of a large float32 product."""
    file, square = GgufFile(Path(gguf)), np.ones((2048, 2048), np.float32)
    shape = ModelSizes.of(file)
    weights = sum(np.prod(t.shape) for name, t in file.tensors.items() if name.startswith("blk."))
    operations = 2 * tokens * (weights + shape.layers * shape.heads * shape.head_size * tokens)
    times_s = []
    for _ in range(4):
        began_s = time.perf_counter()
        square @ square
        times_s.append(time.perf_counter() - began_s)
    return 1000 * min(times_s) * operations / (2 * len(square) ** 3)


@contextmanager
def genai(python, gguf):
    command = [python, "-c", _GENAI, gguf, servers.THREADS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def prefill_ms(tokens):
            print(tokens, file=process.stdin, flush=True)
            return next(float(line) for line in process.stdout if line[0].isdigit())

        prefill_ms(32)
        yield prefill_ms


def cold(gguf, options):
    with running(gguf, OURS, OWN_LLAMA, LLAMA_SERVER) as urls, ExitStack() as stack:
        timers = {"the float32 limit": partial(limit_ms, gguf)}
        if options.genai:
            timers["GenAI"] = stack.enter_context(genai(options.genai, gguf))
        for tokens, rounds in ((512, options.rounds), (2048, 1)):
            workload, label = partial(idle, tokens=tokens, count=1), f"idle, {tokens:,} tokens ms"
            askers = {name: partial(measure, workload, url) for name, url in urls.items()}
            for name, timer in timers.items():
                askers[name] = lambda _, timer=timer, label=label, n=tokens: {label: timer(n)}
            in_turns(askers, rounds)


def cached(gguf, options):
    with running(gguf, OURS, LLAMA_SERVER) as urls:
        in_turns({name: partial(measure, after_cached, url) for name, url in urls.items()}, 1)


def decode(gguf, options):
    """And then the memory that each has needed, with a long prompt too."""
    with running(gguf, OURS, OWN_LLAMA) as urls:
        in_turns({name: partial(measure, decoding, url) for name, url in urls.items()}, 2)
        for url in urls.values():
            measure(partial(idle, tokens=1024, count=1), url, 0)
        statuses = (Path(f"/proc/{each.pid}/status") for each in psutil.Process().children())
        peaks_mb = [int(s.read_text().split("VmHWM:")[1].split()[0]) / 1024 for s in statuses]
        show("peak memory MB", dict(zip(urls, peaks_mb, strict=True)))


def start(gguf, options):
    def timed(name, _):
        began_s = time.monotonic()
        with starters(gguf)[name]():
            return {"a later start ms": 1000 * (time.monotonic() - began_s)}

    in_turns({name: partial(timed, name) for name in (OURS, OWN_LLAMA)}, options.rounds)


def neighbour(gguf, options):
    def slowdown(url, seed):
        workload = partial(idle, tokens=512, count=1)
        (idle_ms,) = measure(workload, url, 2 * seed).values()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            time.sleep(0.2)
            (busy_ms,) = measure(workload, url, 2 * seed + 1).values()
            loop.kill()
        return {"beside a busy loop, % of the idle wait": 100 * busy_ms / idle_ms}

    with running(gguf, OURS, OWN_LLAMA, LLAMA_SERVER) as urls:
        in_turns({name: partial(slowdown, url) for name, url in urls.items()}, options.rounds)


def accuracy(gguf, options):
    reference = None
    for kernels in (Kernels.OPENVINO, Kernels.OPENVINO_BF16):
        model = backend_of(kernels).load_model(Path(gguf))
        tokens = model.tokenize(_TEXT.read_text())[:_KL_TOKENS]
        places, logits = logits_along(model, tokens, _KL_STRIDE)
        model.close()
        if reference is None:
            reference = float_logits(Path(gguf), tokens)[places]
        print(f"mean KL of {kernels}: {mean_divergence(logits, reference):.4f}", flush=True)


def main():
    parts = {each.__name__: each for each in (cold, cached, decode, start, neighbour, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--size", default="135M")
    parser.add_argument("--quantize", default="q8_0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--genai", metavar="PYTHON", help="One that has openvino-genai.")
    options = parser.parse_args()
    name = f"HuggingFaceTB/SmolLM2-{options.size}-Instruct"
    gguf = ttft("pull", name, "--quantize", options.quantize).stdout.strip()
    settings = EngineSettings(threads=int(servers.THREADS))
    print(choose_kernels(Kernels.AUTO, Path(gguf), settings, None, print), flush=True)
    for part in options.parts or parts:
        parts[part](gguf, options)


if __name__ == "__main__":
    main()
