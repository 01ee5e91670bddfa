from pathlib import Path

import msgspec

from ttft.record.file import read_run
from ttft.record.record import Failure, FailureKind
from ttft.render.proxy import proxy_report
from ttft.render.proxy_state import ProxyState, UpstreamState


def test_a_failure_counts_as_infinitely_slow_in_an_upstreams_percentiles():
    records = read_run(Path(__file__).parents[1] / "record/format-1/bench.jsonl").records[-16:]
    for record in records:
        record.host = "busy"
    for record in records[:3]:
        record.failure = Failure(next(iter(FailureKind)), "It failed.")
    upstreams = [UpstreamState(name, None, False, True, 0, 0) for name in ("busy", "idle")]
    state = ProxyState(list(map(msgspec.json.encode, records)), upstreams, 0, len(records), 0, 0)

    table = proxy_report(state).blocks[1].blocks[0]
    busy, idle = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert (busy["requests"], busy["failed"], busy["p95"]) == ("16", "3", "never")
    assert busy["p50"].endswith(" ms")
    assert (idle["requests"], idle["p50"]) == ("0", "-")
