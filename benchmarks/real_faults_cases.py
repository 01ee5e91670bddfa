"""The cases of `real_faults`: servers, the settings that plant a fault, and the right answer."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import ollama

from benchmarks import real_faults_apps as apps
from benchmarks import servers

THREADS = 1  # On two cores, this leaves one for the client, the proxy and the gateway.

SLOW_HOOK = """
import asyncio

from litellm.integrations.custom_logger import CustomLogger


class SlowCheck(CustomLogger):
    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        await asyncio.sleep(3)
        return data


hook = SlowCheck()
"""


@dataclass(frozen=True)
class Case:
    name: str
    expected: str | None  # The cause of the first finding. None, if there must be no finding.
    # Given the case and the programs' paths, it yields each hop's URL, the outermost first.
    stack: Callable
    app: Callable | None  # Its traffic is diagnosed. Without one, the doctor examines the stack.
    flags: str = ""  # Of the model server, as is the environment.
    environment: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)  # For the body of each request.
    aider_flags: tuple = ()


def _warm(chat):
    """A server's first request is not the fault of any case."""
    chat.ask_in_background([apps.say("user", "Hello.")])


@contextmanager
def llama_server(case, programs):
    with servers.llama_server(servers.demo_gguf(), f"-c 8192 {case.flags}", THREADS) as url:
        _warm(apps.OpenAiChat(url, {}))
        yield [url]


@contextmanager
def ollama_server(case, programs):
    # Two names for one file would share a runner.
    small = ("small", servers.demo_gguf("q4_0"))
    with servers.ollama(servers.demo_gguf(), [small], THREADS, **case.environment) as url:
        ollama.Client(host=url).generate(model="demo")
        yield [url]


@contextmanager
def vllm(case, programs):
    with servers.vllm(programs["vllm"], case.flags) as url:
        _warm(apps.OpenAiChat(url, {}))
        yield [url]


@contextmanager
def litellm(case, programs, **settings):
    with (
        llama_server(case, programs) as [upstream],
        servers.litellm(programs["litellm"], upstream, **settings) as url,
    ):
        _warm(apps.OpenAiChat(url, {}))
        yield [url, upstream]


@contextmanager
def nginx(case, programs, directives="proxy_buffering off;", http_directives=""):
    with (
        llama_server(case, programs) as [upstream],
        servers.nginx(upstream, directives, http_directives=http_directives) as url,
    ):
        yield [url, upstream]


@contextmanager
def nginx_round_robin(case, programs):
    with llama_server(case, programs) as [first], llama_server(case, programs) as [second]:
        replicas = "".join(f"server {url.removeprefix('http://')};" for url in (first, second))
        pool = f"upstream pool {{ {replicas} }}"
        with servers.nginx("http://pool", "proxy_buffering off;", http_directives=pool) as url:
            yield [url]


litellm_slow_hook = partial(litellm, hook_source=SLOW_HOOK)
# LiteLLM refuses a request over this limit, and its router then tries again without a word.
litellm_one_at_a_time = partial(
    litellm, deployment={"max_parallel_requests": 1}, router={"num_retries": 8}
)
litellm_low_rpm = partial(
    litellm,
    deployment={"rpm": 7},
    router={"num_retries": 0, "optional_pre_call_checks": ["enforce_model_rate_limits"]},
)
nginx_gzip = partial(nginx, directives="gzip on; gzip_types text/event-stream;")
_RATE_LIMIT = "limit_req_zone $server_port zone=all:1m rate=12r/m;"
nginx_delaying = partial(
    nginx,
    directives="proxy_buffering off; limit_req zone=all burst=20;",
    http_directives=_RATE_LIMIT,
)
nginx_refusing = partial(
    nginx,
    directives="proxy_buffering off; limit_req zone=all; limit_req_status 429;",
    http_directives=_RATE_LIMIT,
)

DOCTOR = None
_NO_CACHE = "--no-cache-prompt"
_SMALL_CONTEXT = {"OLLAMA_CONTEXT_LENGTH": "512"}
_ONE_SLOT = {"OLLAMA_NUM_PARALLEL": "1"}

CASES = [
    Case("llama-healthy", None, llama_server, apps.conversation),
    Case("llama-healthy-titles", None, llama_server, apps.with_titles),
    Case("llama-healthy-doctor", None, llama_server, DOCTOR),
    Case("llama-cache-off", "no-prefix-cache", llama_server, apps.conversation, flags=_NO_CACHE),
    Case("llama-cache-off-doctor", "no-prefix-cache", llama_server, DOCTOR, flags=_NO_CACHE),
    Case("llama-one-slot", "queueing", llama_server, apps.four_users, flags="-np 1"),
    Case(
        "llama-titles",
        "cache-eviction",
        llama_server,
        apps.with_titles,
        flags="-np 1 --cache-ram 0",
    ),
    Case(
        "llama-sleeps",
        "cold-start",
        llama_server,
        apps.with_pauses,
        flags="--sleep-idle-seconds 1",
    ),
    Case("llama-long-ahead", "head-of-line", llama_server, apps.questions_beside_documents),
    Case("llama-timestamp", "unstable-prefix", llama_server, apps.timestamped),
    Case("llama-aider", "unstable-prefix", llama_server, apps.aider_questions),
    Case("ollama-healthy", None, ollama_server, apps.conversation),
    Case("ollama-healthy-doctor", None, ollama_server, DOCTOR),
    Case("ollama-num-ctx", "model-reload", ollama_server, apps.fitted_context),
    Case(
        "ollama-two-models",
        "model-reload",
        ollama_server,
        apps.with_titles_by_another_model,
        environment={"OLLAMA_MAX_LOADED_MODELS": "1"},
    ),
    Case(
        "ollama-keep-alive",
        "cold-start",
        ollama_server,
        apps.with_pauses,
        environment={"OLLAMA_KEEP_ALIVE": "1s"},
    ),
    Case(
        "ollama-small-context",
        "context-truncated",
        ollama_server,
        apps.pasted_notes,
        environment=_SMALL_CONTEXT,
    ),
    Case(
        "ollama-small-context-doctor",
        "context-truncated",
        ollama_server,
        DOCTOR,
        environment=_SMALL_CONTEXT,
    ),
    Case("ollama-titles", "cache-eviction", ollama_server, apps.with_titles, environment=_ONE_SLOT),
    Case("ollama-one-slot", "queueing", ollama_server, apps.four_users, environment=_ONE_SLOT),
    Case("vllm-healthy", None, vllm, apps.conversation),
    Case(
        "vllm-cache-off",
        "no-prefix-cache",
        vllm,
        apps.conversation,
        flags="--no-enable-prefix-caching",
    ),
    Case("vllm-one-slot", "queueing", vllm, apps.four_users, flags="--max-num-seqs 1"),
    Case("litellm-healthy", None, litellm, apps.conversation),
    Case("litellm-slow-hook", "gateway", litellm_slow_hook, apps.conversation),
    Case("litellm-slow-hook-doctor", "gateway", litellm_slow_hook, DOCTOR),
    Case("litellm-one-at-a-time", "retries", litellm_one_at_a_time, apps.four_users),
    Case("litellm-low-rpm", "retries", litellm_low_rpm, apps.four_users_with_short_answers),
    Case("nginx-healthy", None, nginx, apps.long_answers),
    Case("nginx-gzip", "buffering", nginx_gzip, apps.long_answers),
    Case("nginx-gzip-doctor", "buffering", nginx_gzip, DOCTOR),
    Case("nginx-delaying", "queueing", nginx_delaying, apps.four_users_with_short_answers),
    Case("nginx-refusing", "retries", nginx_refusing, apps.conversation),
    Case("nginx-round-robin", "cache-routing", nginx_round_robin, apps.short_conversations),
]
