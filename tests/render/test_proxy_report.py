from pathlib import Path

import msgspec

from ttft.record.record import Failure, FailureKind, Record
from ttft.render.proxy import proxy_report
from ttft.render.proxy_state import ProxyState, UpstreamState


def test_a_failure_counts_as_infinitely_slow_in_an_upstreams_percentiles():
    lines = (Path(__file__).parents[1] / "record/format-1/bench.jsonl").read_bytes().splitlines()
    records = [msgspec.json.decode(line, type=Record) for line in lines if b'"due_at"' in line]
    for record in records:
        record.host = "busy"
    for record in records[:3]:
        record.failure = Failure(next(iter(FailureKind)), "It failed.")
    upstreams = [UpstreamState(name, None, False, True, 0, 0) for name in ("busy", "idle")]
    state = ProxyState(list(map(msgspec.json.encode, records)), upstreams, 0, len(records), 0, 0)

    table = proxy_report(state).blocks[1].blocks[0]
    busy, idle = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert (busy["requests"], busy["failed"], busy["p95"]) == ("18", "3", "never")
    assert busy["p50"].endswith(" ms")
    assert (idle["requests"], idle["p50"]) == ("0", "-")
