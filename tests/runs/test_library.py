"""The doctor, bench and compare as library calls: settings in, a result out, nothing printed."""

import json

import pytest

from tests.support.processes import truth_server
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.record.run import Probe, Reference
from ttft.runs.bench.levels import Sweep, bench
from ttft.runs.bench.sending import LoadPlan
from ttft.runs.compare import compare_endpoints, compare_files
from ttft.runs.doctor.checkup import DoctorSettings, doctor
from ttft.runs.observer import Observer
from ttft.workload.lengths import Length
from ttft.workload.load import Load


class Listener(Observer):
    def __init__(self):
        self.notices, self.stages, self.ids = [], [], []

    def on_notice(self, text):
        self.notices.append(text)

    def on_probe(self, probe):
        self.stages.append(probe)

    def on_level(self, label, load):
        self.stages.append(label)

    def on_record(self, record):
        self.ids.append(record.id)


@pytest.fixture
def heard(capfd):
    yield Listener()
    assert capfd.readouterr() == ("", "")


def small_plan(requests):
    lengths = [Length.parse(text, "a length") for text in ("64", "2")]
    return LoadPlan(Load(*lengths, requests=requests, concurrency=1), warmup=0)


def test_the_doctor_returns_a_diagnosis_and_writes_its_files(tmp_path, heard):
    settings = DoctorSettings(Reference(400, 300, 20), budget_s=3, max_in_flight=2)
    with truth_server("--ttft-ms 5 --itl-ms 1") as truth:
        checkup = doctor(EndpointOptions(truth.url), settings, tmp_path, heard)
    assert heard.notices == ["Caps: 2 requests in flight, about 3 s."]
    assert heard.stages[:2] == [Probe.COLD_START, Probe.CONNECTION]
    assert heard.ids[0] == truth.log[0]["request_id"]
    assert set(tmp_path.iterdir()) == {checkup.page, checkup.profile, checkup.records}
    assert json.loads(checkup.profile.read_text())["floor_ms"] >= 4


def test_bench_sends_each_level_of_a_sweep(tmp_path, heard):
    sweep = Sweep("input-tokens", [40, 80])
    with truth_server("--ttft-ms 5 --itl-ms 1") as truth:
        endpoint = Endpoint(EndpointOptions(truth.url))
        summary = bench(endpoint, small_plan(3), tmp_path / "run.jsonl", heard, sweep=sweep)
    assert (summary.figures.requests, summary.figures.failed) == (6, 0)
    assert heard.notices == ["Sending about 372 tokens, in and out, in 6 requests."]
    assert heard.stages == ["input-tokens=40", "input-tokens=80"]
    assert heard.ids == [entry["request_id"] for entry in truth.log]
    words = [entry["prompt_words"] for entry in truth.log]
    assert words == pytest.approx([40] * 3 + [80] * 3, abs=16)


def test_compare_loads_two_endpoints_in_turn(tmp_path, heard):
    paths = (tmp_path / "slow.jsonl", tmp_path / "quick.jsonl")
    with truth_server("--ttft-ms 400") as slow, truth_server("--ttft-ms 5") as quick:
        endpoints = tuple(Endpoint(EndpointOptions(each.url)) for each in (slow, quick))
        comparison = compare_endpoints(endpoints, small_plan(8), paths, heard)
    slow_ids = {entry["request_id"] for entry in slow.log}
    order = "".join("A" if each in slow_ids else "B" for each in heard.ids)
    assert order == "AAAABBBBBBBBAAAA"
    assert comparison.violations(0.0) == []
    assert compare_files(paths[1], paths[0]).violations(0.5) != []
