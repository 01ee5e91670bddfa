import math
from pathlib import Path

import msgspec
import pytest

from tests.support.live_page import live_report
from ttft.record.record import Failure, FailureKind, Record
from ttft.render.blocks import Section, Tone
from ttft.render.charts import BLUE, Chart, Mark, Plot
from ttft.render.html import page_of
from ttft.render.plotly_figure import figure_of
from ttft.render.proxy_state import UpstreamState, WaitingRequest


def upstream(name, why_down=None, unheard_s=0.0):
    return UpstreamState(name, None, False, why_down, unheard_s, in_flight=0, prefilling=0)


def upstreams_of(report):
    sections = {each.title: each for each in report.blocks if isinstance(each, Section)}
    return sections["Upstreams"].blocks[0]


def test_a_failure_counts_as_infinitely_slow_in_an_upstreams_percentiles():
    lines = (Path(__file__).parents[1] / "record/format-1/bench.jsonl").read_bytes().splitlines()
    records = [msgspec.json.decode(line, type=Record) for line in lines if b'"due_at"' in line]
    for record in records:
        record.host = "busy"
    for record in records[:3]:
        record.failure = Failure(next(iter(FailureKind)), "It failed.")
    table = upstreams_of(live_report(records, [upstream("busy"), upstream("idle")]))
    busy, idle = (dict(zip(table.header, row, strict=True)) for row in table.rows)
    assert (busy["requests"], busy["failed"], busy["p95"]) == ("18", "3", "never")
    assert busy["p50"].endswith(" ms")
    assert (idle["requests"], idle["p50"]) == ("0", "-")


def healthy(count):
    return [Record(id=str(n), due_at=n, ttft_ms=50, e2e_ms=90, host="a") for n in range(count)]


def failed(at, kind):
    return Record(id=str(at), due_at=at, failure=Failure(kind, "It broke."), host="a")


@pytest.mark.parametrize(
    ("state", "last", "health", "outage"),
    [
        (upstream("a"), [], "up", None),
        (upstream("a", unheard_s=600), [], "answered 10 min ago", None),
        (upstream("a"), [FailureKind.TOO_LONG], "up", None),
        (upstream("a", why_down="Refused."), [], "down", "a is down. Refused."),
        (upstream("a"), [FailureKind.CUT], "failing", "The last request failed. It broke."),
        (upstream("a"), [FailureKind.AUTH] * 3, "failing", "The last 3 requests failed."),
    ],
)
def test_an_outage_leads_after_much_healthy_traffic(state, last, health, outage):
    records = healthy(500) + [failed(500 + n, kind) for n, kind in enumerate(last)]
    report = live_report(records, [state])
    assert upstreams_of(report).rows[0][1].text == health
    headline = report.blocks[0]
    assert headline.text.startswith(outage) if outage else headline.tone is not Tone.BAD


def test_an_upstream_that_was_never_tried_is_not_called_up():
    report = live_report([], [upstream("a", unheard_s=math.inf)])
    assert upstreams_of(report).rows[0][1].text == "not tried yet"


@pytest.mark.parametrize(("unanswered_s", "is_outage"), [(50, True), (1, False)])
def test_a_long_silence_leads_unless_others_are_answered(unanswered_s, is_outage):
    waiting = [WaitingRequest(45_000, "m", 100, "a", is_stream=True)]
    now = {"longest_waiting": waiting, "without_token": 1, "unanswered_s": unanswered_s}
    headline = live_report(healthy(50), [upstream("a")], **now).blocks[0]
    assert (headline.text == "No first token has come for 45.0 s.") == is_outage


@pytest.mark.parametrize(("requests", "is_drawn"), [(19, False), (20, True)])
def test_cache_hits_are_drawn_only_as_a_line(requests, is_drawn):
    page = page_of(live_report(healthy(requests), [upstream("a")]), is_live=True)
    assert ("Cache hits" in page) == is_drawn


@pytest.mark.parametrize(("others", "has_legend"), [([], False), ([1.0], True)])
def test_one_series_has_no_legend(others, has_legend):
    plots = [Plot("a", Mark.DOTS, BLUE, [1.0], [1.0]), Plot("b", Mark.DOTS, BLUE, others, others)]
    assert figure_of(Chart("", "", "", plots))["data"][0]["showlegend"] == has_legend
