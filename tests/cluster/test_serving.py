import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
import openai
import pytest

from tests.engine.test_logits import TOLERANCES
from tests.support import namespaces
from tests.support.processes import served, ttft
from tests.support.raw_http import eventually

# The openai client's own, about the completions API.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Front:
    def __init__(self, server, client, records):
        self.server, self.client, self._records = server, client, records

    def pid(self, worker):
        return int(re.findall(rf"{worker} on \S+ \(process (\d+)", "".join(self.server.said))[-1])

    def hear(self, words):
        said = self.server.said
        while not said.append(line := self.server.process.stderr.readline()) and words not in line:
            assert line, "".join(said)
        return line

    def complete(self, prompt, tokens=8, **options):
        options = {"temperature": 0, **options}
        return self.client.completions.create(
            model="m", prompt=prompt, max_tokens=tokens, **options
        )

    def workers(self, answer):
        for _ in range(100):
            for line in map(json.loads, self._records.read_text().split("\n")[:-1]):
                if line["id"] == answer.id:
                    return line["host"].split(",")
            time.sleep(0.05)


@contextmanager
def front(launcher, *arguments):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        records, door = Path(folder, "records"), f"{folder}/door"
        records.touch()
        with (
            served(*arguments, "--threads", 1, "--out", records, launcher=launcher) as server,
            namespaces.door(launcher, door, httpx.URL(server.url).port),
            httpx.Client(transport=httpx.HTTPTransport(uds=door), timeout=60) as http,
        ):
            client = openai.OpenAI(
                base_url=server.url, api_key="s3cret-key", http_client=http, max_retries=0
            )
            yield Front(server, client, records)


def counting(start, end):
    return "".join(f" {number}," for number in range(start, end))


@pytest.fixture(scope="module")
def pools(cluster, demo_gguf):
    flags = ("--prefill-workers", 1, "--decode-workers", 1, "--ray", cluster.address)
    with front(cluster.launcher, demo_gguf, "--context", 2048, *flags) as running:
        yield running


def test_pools_are_spread_over_the_machines(two_nodes, pools):
    assert set(re.findall(r"Ready: \S+ on (\S+)", "".join(pools.server.said))) == {
        "10.0.0.1",
        "10.0.0.2",
    }


def test_only_a_long_uncached_prompt_takes_the_hop(pools):
    long = pools.complete(counting(100, 130), 10)
    assert long.choices[0].text == counting(130, 132)
    assert pools.workers(long) == ["prefill-1", "decode-1"]
    assert long.timings["transfer_ms"] > 0 and long.timings["cache_n"] == 0
    assert long.usage.completion_tokens == 10

    for prompt, cached_tokens in ((counting(100, 134), 150), ("Hello", 0)):
        direct = pools.complete(prompt)
        assert pools.workers(direct) == ["decode-1"] and "transfer_ms" not in direct.timings
        assert direct.timings["cache_n"] >= cached_tokens


def test_a_schema_and_a_stop_string_hold_across_the_hop(pools):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wanted = {"name": "n", "schema": schema | {"additionalProperties": False}}
    answer = pools.client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": counting(200, 226)}],
        response_format={"type": "json_schema", "json_schema": wanted},
    )
    assert len(pools.workers(answer)) == 2
    assert isinstance(json.loads(answer.choices[0].message.content)["ok"], bool)
    stopped = pools.complete(counting(300, 328), 30, stop="28, 329, 33")
    assert (stopped.choices[0].text, len(pools.workers(stopped))) == (" 3", 2)


def test_a_killed_decode_worker_repeats_and_loses_nothing(pools):
    text = ""
    for number, chunk in enumerate(pools.complete(counting(400, 428), 50, stream=True)):
        text += chunk.choices[0].text
        if number == 12:
            os.kill(pools.pid("decode-1"), signal.SIGKILL)
    assert text == counting(428, 438)
    assert pools.workers(chunk) == ["prefill-1", "decode-1", "prefill-1"]
    pools.hear("is back")
    assert pools.workers(pools.complete("Hello")) == ["decode-1"]


def test_a_killed_prefill_workers_prompt_is_redone(pools):
    with pools.complete(counting(500, 560), 10, stream=True) as stream:
        os.kill(pools.pid("prefill-1"), signal.SIGKILL)
        chunks = list(stream)
    assert "".join(chunk.choices[0].text for chunk in chunks) == counting(560, 562)
    assert pools.workers(chunks[-1]) == ["prefill-1", "decode-1"]
    assert "transfer_ms" not in chunks[-1].timings
    pools.hear("is back")


def test_a_hang_up_stops_the_worker(pools):
    def page():
        return pools.client._client.get(pools.server.root + "/metrics").text

    with pools.complete("1, 2, 3,", 1900, stream=True, extra_body={"ignore_eos": True}):
        eventually(lambda: "ttft_requests_running 1" in page())
    eventually(lambda: "ttft_requests_running 0" in page(), within_s=5)
    assert "ttft_engines_up 2" in page()


@pytest.mark.parametrize("kernels", ["openvino", "llama"])
def test_logits_through_both_pools_are_those_of_one_engine(cluster, demo_gguf, kernels):
    module = "tests.support.pool_logits"
    script = [sys.executable, "-m", module, cluster.address, demo_gguf, kernels]
    done = subprocess.run([*cluster.launcher, *script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["computed_again"] == 0 and result["distance"] < TOLERANCES["demo"]


def test_a_machine_with_another_model_is_refused(two_nodes, tiny_gguf):
    gguf = tiny_gguf()
    two_nodes.far.run(f"mount --bind {tiny_gguf('llama3')} {gguf}")
    flags = ("--replicas", 2, "--threads", 3, "--port", 0, "--ray", two_nodes.address)
    flags += ("--kernels", "llama")
    done = ttft("serve", gguf, *flags, launcher=two_nodes.launcher, timeout=60)
    assert done.returncode == 2
    assert re.search(r"on 10\.0\.0\.2 .* can't serve\. Its model file differs", done.stderr)


def test_local_replicas(tiny_gguf):
    """In one test, as a start takes seconds."""
    gguf = tiny_gguf()
    with nullcontext() if namespaces.why_not() else namespaces.machine() as alone:
        launcher = alone.launcher if alone else []
        with front(launcher, gguf, "--replicas", 2, "--api-key", "s3cret-key") as replicas:
            keeps_prefixes_where_they_are(replicas)
            keeps_to_itself(replicas, alone)
            goes_on_with_a_seeded_answer_and_refuses_a_changed_model(replicas, gguf, tiny_gguf)


def keeps_prefixes_where_they_are(replicas):
    prompts = [[token] * 200 for token in (40, 41)]
    with ThreadPoolExecutor() as pool:
        homes = [replicas.workers(answer) for answer in pool.map(replicas.complete, prompts)]
    assert sorted(homes) == [["replica-1"], ["replica-2"]]
    for prompt, home in 2 * list(zip(prompts, homes, strict=True))[::-1]:
        assert replicas.workers(replicas.complete([*prompt, 50])) == home


def keeps_to_itself(replicas, alone):
    network = Path(f"/proc/{replicas.server.process.pid}/net")
    files = [
        path for path in Path("/tmp").glob("ttft*/ray/session_latest/logs/**/*") if path.is_file()
    ]
    assert files and not any(b"s3cret-key" in path.read_bytes() for path in files)
    if alone:
        rows = [
            row.split()
            for name in ("tcp", "tcp6")
            for row in (network / name).read_text().splitlines()[1:]
        ]
        listening = {row[1].partition(":")[0][-8:] for row in rows if row[3] == "0A"}
        assert listening <= {"0100007F", "01000000"}
        names, counts = (row.split() for row in (network / "snmp").read_text().splitlines()[:2])
        assert counts[names.index("OutNoRoutes")] == "0"


def goes_on_with_a_seeded_answer_and_refuses_a_changed_model(replicas, gguf, tiny_gguf):
    options = {"temperature": 2, "seed": 7, "extra_body": {"ignore_eos": True, "top_k": 1 << 20}}
    whole = replicas.complete([60] * 200, 400, **options)
    (home,) = replicas.workers(whole)
    shutil.move(tiny_gguf("llama3"), gguf)
    with replicas.complete([60] * 200, 400, stream=True, **options) as stream:
        first = next(stream)
        os.kill(replicas.pid(home), signal.SIGKILL)
        text = "".join(chunk.choices[0].text for chunk in (first, *stream))
    assert len(replicas.workers(first)) == 2
    assert text == whole.choices[0].text
    assert home in replicas.hear("model file differs")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--decode-workers 1", "together"),
        ("--replicas 2 --prefill-workers 1 --decode-workers 1", "not both"),
        ("--ray ray://head:10001", "HOST:PORT"),
        ("--ray 127.0.0.1:1", "No Ray cluster answers"),
    ],
)
def test_bad_usage(cli, tiny_gguf, flags, words):
    outcome = cli("serve", tiny_gguf(), "--port", 0, *flags.split())
    assert outcome.status == 2 and words in outcome.words
