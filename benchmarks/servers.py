"""Real servers on loopback. llama-server, ollama and nginx are looked for on PATH."""

import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.processes import TTFT, ttft
from ttft.engine.settings import DEMO_MODEL

THREADS = str(len(os.sched_getaffinity(0)))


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
            for _ in range(1200):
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


def llama_server(gguf, flags=""):
    port = free_port()
    command = ["llama-server", "-m", gguf, "--port", port, "-t", THREADS, *flags.split()]
    return serving(command, port, "/health")


def ttft_serve(gguf, flags=""):
    port = free_port()
    command = [*TTFT, "serve", gguf, "--port", port, "--threads", THREADS, *flags.split()]
    return serving(command, port, "/health")


@contextmanager
def ollama(gguf, **settings):
    """With the model `demo` created and not yet loaded."""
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
            modelfile.write_text(f"FROM {gguf}\nPARAMETER num_thread {THREADS}\n")
            create = ["ollama", "create", "demo", "-f", modelfile]
            subprocess.run(create, env=environment, check=True, capture_output=True)
            yield url


@contextmanager
def nginx(upstream, directives, launcher=()):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        temp_paths = "".join(
            f"{name}_temp_path {folder}/{name};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = Path(folder) / "nginx.conf"
        config.write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; "
            "events { worker_connections 4096; }"
            f"http {{ access_log off; {temp_paths} server {{ listen 127.0.0.1:{port};"
            f"location / {{ proxy_pass {upstream}; {directives} }} }} }}"
        )
        with serving(
            [*launcher, "nginx", "-e", f"{folder}/log", "-c", config], port, "/health"
        ) as url:
            yield url
