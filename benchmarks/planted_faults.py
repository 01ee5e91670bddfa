"""Does the doctor name a planted fault first, and price it right?

python -m benchmarks.planted_faults [--jitter-ms 20] [--seeds 3]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import truth_server, ttft_json

HEALTHY = "--per-prompt-token-us 200 --prefix-cache"
TRUE_TOKENS_PER_S = 5000
# Name: the server's flags, the doctor's, the first finding and its true gain in ms.
CASES = {
    "healthy": (HEALTHY, "", None, None),
    "healthy, 8 at once": (HEALTHY, "--concurrency 8", None, None),
    "cold start": (f"{HEALTHY} --cold-ms 1500", "", "cold-start", 1500),
    "buffering": (f"{HEALTHY} --buffer", "", "buffering", 3980),
    "reasoning": (f"{HEALTHY} --reasoning-tokens 50", "", "reasoning", 1000),
    "hidden reasoning": (
        f"{HEALTHY} --reasoning-tokens 50 --hide-reasoning",
        "",
        "reasoning",
        1000,
    ),
    "no cache": ("--per-prompt-token-us 200", "", "no-prefix-cache", 300),
    "no cache, no counts": ("--per-prompt-token-us 200 --hide-cached", "", "no-prefix-cache", 300),
    "3 replicas": (f"{HEALTHY} --replicas 3", "", "cache-routing", 300),
    "1 slot": (f"{HEALTHY} --slots 1", "--concurrency 8", "queueing", 700),
    "2 slots": (f"{HEALTHY} --slots 2", "--concurrency 8", "queueing", 300),
    "2 slots, held": (f"{HEALTHY} --slots 2 --hold-slots", "--concurrency 8", "queueing", 6270),
    "tunnel": (f"{HEALTHY} --network-ms 200", "", "gateway", 200),
    "head of line": (f"{HEALTHY} --head-of-line 1000", "--concurrency 8", "head-of-line", 500),
    "batch wait": (f"{HEALTHY} --batch-wait 4:250", "", "batch-wait", 250),
    "truncation": (f"{HEALTHY} --context 1024 --truncate", "", "context-truncated", None),
}


def examine(name, jitter_ms, seed):
    server_flags, doctor_flags, cause, gain_ms = CASES[name]
    server_flags += f" --jitter-ms {jitter_ms} --seed {seed}"
    with truth_server(server_flags) as truth, tempfile.TemporaryDirectory() as folder:
        result = ttft_json("doctor", truth.url, "--out", folder, *doctor_flags.split())
    first = (result["findings"] or [{}])[0]
    profile = result["profile"]
    rate_error = (profile["prefill_tokens_per_s"] or 0) / TRUE_TOKENS_PER_S - 1
    gain = f"{first['gain_ms']:.0f} / {gain_ms}" if gain_ms and first.get("gain_ms") else ""
    is_right = first.get("cause") == cause
    print(
        f"| {name} | {first.get('cause', 'none')}{'' if is_right else ' (WRONG)'} | {gain} "
        f"| {rate_error:+.1%} | {profile['prefix_cache']} | {profile['parallel_prefills']} |",
        flush=True,
    )
    return is_right, abs(rate_error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jitter-ms", type=float, default=0)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print("| Case | First finding | Gain / true (ms) | Rate error | Cache | Parallel prefills |")
    runs = [(name, arguments.jitter_ms, seed) for seed in range(arguments.seeds) for name in CASES]
    with ThreadPoolExecutor(8) as pool:  # The truth server sleeps, so runs don't compete.
        rights, errors = zip(*pool.map(lambda run: examine(*run), runs), strict=True)
    print(f"{sum(rights)} of {len(rights)} right; the worst rate is off by {max(errors):.1%}")


if __name__ == "__main__":
    main()
