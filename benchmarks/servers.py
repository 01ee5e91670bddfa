"""Real servers on loopback. llama-server, ollama and nginx are looked for on PATH."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.processes import TTFT, ttft
from ttft.engine.settings import DEMO_MODEL

THREADS = str(len(os.sched_getaffinity(0)))
BEST_LLAMA_FLAGS = "-fa on -np 1"
LITELLM_KEY = "sk-benchmark-on-loopback"
_START_TIMEOUT_S = 600  # vLLM takes minutes on a CPU.


@cache
def demo_gguf(quantization="q8_0"):
    done = ttft("pull", DEMO_MODEL, "--quantize", quantization)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def demo_folder():
    """The demo model as it is published."""
    names = ["config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"]
    for name in names:
        hf_hub_download(DEMO_MODEL, f"{name}.json")
    return str(Path(hf_hub_download(DEMO_MODEL, "model.safetensors")).parent)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, ready_path, environment=None):
    """Yield the URL of a process once it answers."""
    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **quiet) as process:
        try:
            deadline_s = time.monotonic() + _START_TIMEOUT_S
            while time.monotonic() < deadline_s:
                try:
                    urllib.request.urlopen(url + ready_path, timeout=5).close()
                    break
                except OSError:
                    assert process.poll() is None, f"{command[0]} exited"
                    time.sleep(0.05)
            else:
                raise TimeoutError(f"{command[0]} never became ready")
            yield url
        finally:
            process.terminate()


def llama_server(gguf, flags="", threads=THREADS):
    port = free_port()
    command = ["llama-server", "-m", gguf, "--port", port, "-t", threads, *flags.split()]
    return serving(command, port, "/health")


def ttft_serve(gguf, flags=""):
    port = free_port()
    command = [*TTFT, "serve", gguf, "--port", port, "--threads", THREADS, *flags.split()]
    return serving(command, port, "/health")


@contextmanager
def ollama(gguf, other_models=(), threads=THREADS, template=None, **settings):
    """With the model `demo`, and any others as (name, GGUF), created and not yet loaded."""
    templated = f'TEMPLATE """{template}"""\n' if template else ""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {
            "HOME": home,
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_NO_CLOUD": "1",
            **settings,
        }
        with serving(["ollama", "serve"], port, "/api/version", environment) as url:
            modelfile = Path(home) / "Modelfile"
            for name, path in [("demo", gguf), *other_models]:
                modelfile.write_text(f"FROM {path}\nPARAMETER num_thread {threads}\n{templated}")
                create = ["ollama", "create", name, "-f", modelfile]
                subprocess.run(create, env=environment, check=True, capture_output=True)
            yield url


def vllm_variables():
    return {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",  # Its front end needs a core too.
    }


@contextmanager
def vllm(program, flags=""):
    """A CPU build, serving the model `demo`."""
    port = free_port()
    command = [program, "serve", demo_folder(), "--served-model-name", "demo"]
    command += ["--host", "127.0.0.1", "--port", port, "--max-model-len", 2048]
    command += ["--dtype", "float32", "--enforce-eager", *flags.split()]
    with tempfile.TemporaryDirectory() as home:
        environment = {"PATH": os.environ["PATH"], "HOME": home, **vllm_variables()}
        with serving(command, port, "/v1/models", environment) as url:
            yield url


@contextmanager
def litellm(program, upstream, deployment=None, router=None, hook_source=None):
    """It demands LITELLM_KEY. `hook_source` is a Python module that defines a callback, `hook`."""
    port = free_port()
    route = {"model": "openai/demo", "api_base": f"{upstream}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "demo", "litellm_params": route | (deployment or {})}],
        "router_settings": router or {},
    }
    with tempfile.TemporaryDirectory() as home:
        if hook_source:
            (Path(home) / "hooks.py").write_text(hook_source)
            config["litellm_settings"] = {"callbacks": ["hooks.hook"]}
        config_path = Path(home) / "config.yaml"
        config_path.write_text(json.dumps(config))
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "LITELLM_MASTER_KEY": LITELLM_KEY,
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        }
        command = [program, "--config", config_path, "--host", "127.0.0.1", "--port", port]
        with serving(command, port, "/health/liveliness", environment) as url:
            yield url


@contextmanager
def nginx(upstream, directives, launcher=(), http_directives=""):
    """`directives` go in the location, and `http_directives` beside the server."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        temp_paths = "".join(
            f"{name}_temp_path {folder}/{name};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = Path(folder) / "nginx.conf"
        config.write_text(
            "user root; "  # In a user namespace, there is no "nobody" to own its folders.
            f"daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; "
            "events { worker_connections 4096; }"
            f"http {{ access_log off; {temp_paths} {http_directives}"
            f"server {{ listen 127.0.0.1:{port};"
            f"location / {{ proxy_pass {upstream}; {directives} }} }} }}"
        )
        with serving(
            [*launcher, "nginx", "-e", f"{folder}/log", "-c", config], port, "/health"
        ) as url:
            yield url
