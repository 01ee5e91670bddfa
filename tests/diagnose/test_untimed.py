"""Requests with neither a first token nor an error can't make a service look well."""

import json

import pytest

SLO = ("--slo", "ttft.p95<500ms")


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def records(path, **fields_of_every_third):
    usual = {"headers_ms": 1, "ttft_ms": 20, "ttfv_ms": 20, "e2e_ms": 25}
    rows = [
        {"type": "request", "version": 1, "id": str(number), "due_at": 1_800_000_000 + number}
        | ((number % 3 == 0 and fields_of_every_third) or usual)
        for number in range(60)
    ]
    return write_lines(path, rows)


def observations(path, hung):
    rows = [
        {
            "traceId": str(number),
            "type": "GENERATION",
            "level": "DEFAULT",
            "startTime": f"2026-09-21T14:{number:02}:00.000Z",
            "completionStartTime": None if number < hung else f"2026-09-21T14:{number:02}:00.100Z",
            "endTime": None if number < hung else f"2026-09-21T14:{number:02}:01.000Z",
        }
        for number in range(60)
    ]
    return write_lines(path, rows)


def table(path, empty):
    rows = (f"{number},{'' if number < empty else 100}\n" for number in range(60))
    path.write_text("id,ttft_ms\n" + "".join(rows))
    return path


@pytest.mark.parametrize("kind", ["empty answers", "hung calls", "empty cells"])
def test_no_gate_passes(cli, tmp_path, kind):
    well, ill = tmp_path / "well", tmp_path / "ill"
    if kind == "empty answers":
        records(well), records(ill, headers_ms=1, e2e_ms=25, output_tokens=0)
    elif kind == "hung calls":
        observations(well, hung=0), observations(ill, hung=20)
    else:
        table(well, empty=0), table(ill, empty=20)
    assert cli("report", well, *SLO).status == 0
    assert cli("compare", well, well, "--fail-if-worse", "10%").status == 0
    assert cli("report", ill, *SLO).status == 1
    assert cli("compare", well, ill, "--fail-if-worse", "10%").status == 1


def test_the_diagnosis_does_not_call_them_within_the_target(cli, tmp_path):
    path = records(tmp_path / "r.jsonl", headers_ms=1, e2e_ms=25)
    result = cli("diagnose", path, "--json").json
    assert result["meets_target"] is None and "within" not in result["verdict"]
    assert "20 requests with no first token" in result["verdict"]


def test_an_export_keeps_abandoned_requests_as_failures(cli, tmp_path):
    path = records(tmp_path / "r.jsonl", hung_up=True, waited_ms=5000)
    cli("export", path, "--to", "csv", "--out", tmp_path / "r.csv")
    assert cli("report", tmp_path / "r.csv", "--json").json["failed"] == 20


def test_another_columns_decimal_comma_shows_that_a_point_groups(cli, tmp_path):
    path = tmp_path / "r.csv"
    path.write_text("id;ttft_ms;e2e_ms\n" + "".join(f"{n};1.200;2.300,5\n" for n in range(20)))
    assert cli("report", path, "--json").json["ttft_ms"]["p50"] == 1200


def test_every_verdict_opens_with_them(cli, tmp_path):
    well, ill = records(tmp_path / "well"), records(tmp_path / "ill", headers_ms=1, e2e_ms=25)
    opening = "The times leave out 20 requests with no first token, of 60."
    diagnosis, comparison = (
        cli("diagnose", ill, "--json").json,
        cli("compare", well, ill, "--json").json,
    )
    assert diagnosis["verdict"].startswith(opening) and opening in cli("report", ill).words
    assert comparison["verdict"] == "worse" and "from 0.0% to 33.3%" in comparison["reason"]
    told = (diagnosis, comparison["after"], cli("report", ill, "--json").json)
    assert [each["without_first_token"] for each in told] == [20] * 3


def test_a_comparison_that_fails_says_why_first(cli, tmp_path):
    well, lost = records(tmp_path / "well"), tmp_path / "lost"
    failed = {"type": "request", "version": 1, "id": "x", "due_at": 1_800_000_000}
    write_lines(lost, [failed | {"failure": {"kind": "cut", "message": "Cut."}}])
    (one := tmp_path / "one").write_text(well.read_text() + lost.read_text())
    gated, ungated = cli("compare", well, one, "--fail-if-worse", "10%"), cli("compare", lost, well)
    assert (gated.status, ungated.status) == (1, 1)
    assert "Gate failed: 1.6% of requests failed, against 0.0% before. Not dist" in gated.words
    assert "No request was answered before." in ungated.words
