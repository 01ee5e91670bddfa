"""Run the doctor on real servers, apply each fix, and set the gain beside the prediction.

    python -m benchmarks.doctor_fixes [fit cache nginx crowd ollama]

Gains are timed with the `openai` client, so that they owe nothing to ttft's own.
"""

import json
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai

from benchmarks import servers
from tests.support.processes import ttft_json
from ttft.workload.text import FreshText

TEMPLATE_TOKENS = 16
words = FreshText().words


def doctor(label, url, *flags):
    with tempfile.TemporaryDirectory() as folder:
        started_s = time.monotonic()
        result = ttft_json("doctor", url, "--out", folder, *flags)
    result["by_cause"] = {finding["cause"]: finding for finding in result["findings"]}
    gains = {cause: finding["gain_ms"] for cause, finding in result["by_cause"].items()}
    print(f"\n{label}, {time.monotonic() - started_s:.0f} s: {gains}")
    for probe in result["probes"]:
        print(f"    {probe['probe']}: {probe['summary']}", flush=True)
    return result


def first_token_ms(url, prefix, own_tokens, output_tokens=1):
    messages = [
        {"role": "system", "content": prefix},
        {"role": "user", "content": words(max(own_tokens - TEMPLATE_TOKENS, 1))},
    ]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        create, waited_ms = client.chat.completions.create, None
        started_s = time.monotonic()
        for chunk in create(
            model="demo",
            messages=messages,
            max_tokens=output_tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        ):
            if waited_ms is None and chunk.choices and chunk.choices[0].delta.content:
                waited_ms = (time.monotonic() - started_s) * 1000
        return waited_ms or (time.monotonic() - started_s) * 1000


def check(result, cause, before, after, rounds=5):
    """Interleaved, so that the machine's drift falls on both sides."""
    gain_ms = statistics.median(before() - after() for _ in range(rounds))
    predicted_ms = result["by_cause"][cause]["gain_ms"]
    error = gain_ms / predicted_ms - 1
    print(
        f"  {cause}: predicted {predicted_ms:.0f} ms, gained {gain_ms:.0f} ms ({error:+.0%})",
        flush=True,
    )


def primed_prefix(*urls):
    prefix = words(1500)
    for url in urls:
        first_token_ms(url, prefix, 20)
    return prefix


def post(url, body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=300) as response:
        return json.load(response)


def fit(gguf):
    with servers.llama_server(gguf) as url:
        result = doctor("llama-server", url)
        a, b, c = list(result["profile"]["prefill_fit"].values())[:3]
        for tokens in (640, 1000, 1600, 2400):
            body = {"prompt": words(tokens), "n_predict": 1}
            timings = post(f"{url}/completion", body)["timings"]
            n, true_ms = timings["prompt_n"], timings["prompt_ms"]
            error = (a + b * n + c * n * n) / true_ms - 1
            print(f"  {n} tokens: the server took {true_ms:.0f} ms, the fit is off by {error:+.0%}")
        prefix = primed_prefix(url)
        check(
            result,
            "long-prompt",
            lambda: first_token_ms(url, prefix, 500),
            lambda: first_token_ms(url, prefix, 250),
        )


def cache(gguf):
    with servers.llama_server(gguf, "--no-cache-prompt") as url:
        result = doctor("llama-server --no-cache-prompt", url)
        with servers.llama_server(gguf, "--cache-prompt") as fixed:
            prefix = primed_prefix(fixed)
            check(
                result,
                "no-prefix-cache",
                lambda: first_token_ms(url, prefix, 500),
                lambda: first_token_ms(fixed, prefix, 500),
            )


def nginx(gguf):
    holding = "gzip on; gzip_types text/event-stream;"
    with servers.llama_server(gguf) as upstream, servers.nginx(upstream, holding) as url:
        result = doctor("llama-server behind nginx", url)
        directives = " ".join(re.findall(r"`(.*?)`", result["by_cause"]["buffering"]["fix"]))
        with servers.nginx(upstream, f"{holding} {directives}") as fixed:
            doctor(f"the same with {directives}", fixed)
            prefix = primed_prefix(url)
            check(
                result,
                "buffering",
                lambda: first_token_ms(url, prefix, 500, 200),
                lambda: first_token_ms(fixed, prefix, 500, 200),
            )


def crowd(gguf):
    def together_ms(url, prefix, count):
        with ThreadPoolExecutor(count) as pool:
            return statistics.fmean(
                pool.map(lambda _: first_token_ms(url, prefix, 500), range(count))
            )

    def behind_long_ms(url):
        prefix = primed_prefix(url)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(first_token_ms, url, words(4), 2000)
            time.sleep(0.2)
            return first_token_ms(url, prefix, 500)

    with servers.llama_server(gguf) as url:
        result = doctor("llama-server, 4 at once", url, "--concurrency", 4)
        prefix = words(1500)
        together_ms(url, prefix, 4)  # Each slot learns the prefix.
        # No second machine here: half the requests stand for what each of two replicas would get.
        check(
            result,
            "queueing",
            lambda: together_ms(url, prefix, 4),
            lambda: together_ms(url, prefix, 2),
        )
        with servers.ttft_serve(gguf) as fixed:
            check(
                result, "head-of-line", lambda: behind_long_ms(url), lambda: behind_long_ms(fixed)
            )


def ollama(gguf):
    def first_request_ms(preload):
        with servers.ollama(gguf, **({"OLLAMA_KEEP_ALIVE": "-1"} if preload else {})) as url:
            if preload:
                post(f"{url}/api/generate", {"model": "demo"})
            return first_token_ms(url, words(4), 20)

    with servers.ollama(gguf, OLLAMA_CONTEXT_LENGTH="1024") as url:
        result = doctor("Ollama, unloaded, with a context of 1,024", url)
    check(result, "cold-start", lambda: first_request_ms(False), lambda: first_request_ms(True))
    name, value = re.search(r"(\w+)=(\d+)", result["by_cause"]["context-truncated"]["fix"]).groups()
    with servers.ollama(gguf, OLLAMA_KEEP_ALIVE="-1", **{name: value}) as url:
        post(f"{url}/api/generate", {"model": "demo"})
        doctor(f"the same, preloaded, with {name}={value}", url)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (fit, cache, nginx, crowd, ollama)}
    for name in sys.argv[1:] or cases:
        cases[name](servers.demo_gguf())
