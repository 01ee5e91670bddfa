"""Files that the release wrote open whole, with the values that it read from them."""

import csv
import gzip
import io
import json

import duckdb
import pytest

from tests.released.pins import PROFILE, records

WRITERS = ["bench", "sweep", "search", "doctor", "proxy", "sdk", "serve", "simulate"]
TIMES = ["ttft_ms", "ttfv_ms", "itl_ms", "tpot_ms", "e2e_ms"]
TOTALS = ["requests", "failed", "failures", "duration_s", "requests_per_s"]
TOTALS += ["input_tokens_per_s", "output_tokens_per_s"]


def picked(answer, *names):
    return {name: answer[name] for name in names}


def figures(answer):
    times = {name: picked(answer[name], "p50", "p90", "p95", "p99") for name in TIMES}
    return picked(answer, *TOTALS) | times


@pytest.mark.parametrize("writer", WRITERS)
def test_every_row(rows, assert_kept, writer):
    assert_kept(rows(records(writer)))


@pytest.mark.parametrize("writer", [writer for writer in WRITERS if writer != "doctor"])
def test_the_report(cli, assert_kept, writer):
    answer = cli("report", records(writer), "--json").json
    run = picked(answer, "url", "api", "model", "workload", "simulated", "skipped", "cold")
    steps = [picked(step, "label", "value") | figures(step) for step in answer["steps"]]
    assert_kept(figures(answer) | run | {"steps": steps})


def test_the_report_of_a_search(cli, assert_kept):
    answer = cli("report", records("search"), "--json").json
    assert_kept(picked(answer, "max_rate") | picked(answer["steps"][0], "workers"))


def test_the_report_of_a_doctors_run(cli, assert_kept):
    answer = cli("report", records("doctor"), "--json").json
    assert_kept(picked(answer, "profile", "reference"))


@pytest.mark.parametrize("writer", ["proxy", "sdk", "serve", "simulate"])
def test_the_waits_in_a_diagnosis(cli, assert_kept, writer):
    answer = cli("diagnose", records(writer), "--json").json
    assert_kept(picked(answer, "requests", "failed", "skipped", "wait_ms", "itl_ms"))


@pytest.mark.parametrize("writer", ["bench", "proxy", "sdk", "simulate"])
def test_columns_of_each_format(cli, rows, assert_kept, writer):
    table = csv.DictReader(io.StringIO(cli("export", records(writer), "--to", "csv").out))
    assert cli("export", records(writer), "--to", "parquet", "--out", "rows.parquet").status == 0
    with duckdb.connect() as database:
        parquet = database.read_parquet("rows.parquet")
        types = dict(zip(parquet.columns, map(str, parquet.types), strict=True))
        parquet_rows = len(parquet)
    assert_kept(
        {
            "leading": table.fieldnames[:12],  # The manual gives their order.
            "csv": list(table),
            "parquet": types,
            "parquet rows": parquet_rows,
            "jsonl": set(rows(records(writer))[0]),
        }
    )


def test_files_open_unzipped_and_joined(cli, tmp_path):
    joined = b"".join(gzip.decompress(records(each).read_bytes()) for each in ("proxy", "sdk"))
    (tmp_path / "joined.jsonl").write_bytes(joined)
    assert cli("report", "joined.jsonl", "--json").json["requests"] == 48


def test_fingerprints_tell_where_a_prefix_broke(cli, tmp_path):
    lines = map(json.loads, gzip.decompress(records("proxy").read_bytes()).splitlines())
    without_prompts = ({k: v for k, v in line.items() if k != "body"} for line in lines)
    (tmp_path / "proxy.jsonl").write_text("\n".join(map(json.dumps, without_prompts)) + "\n")
    findings = cli("diagnose", "proxy.jsonl", "--json").json["findings"]
    assert "messages[0].content" in [finding["where"] for finding in findings]


def test_kept_prompts_are_linted_and_priced_by_the_profile(cli, assert_kept):
    answer = cli("lint", records("proxy"), "--profile", PROFILE, "--json").json
    assert_kept(picked(answer, "requests", "mean_tokens", "tokens_are_estimated", "prefill_ms"))


def test_the_profile_gives_an_estimate(cli, assert_kept):
    answer = cli("estimate", "--hardware", PROFILE, "--json").json
    assert_kept(picked(answer, "model", "input_tokens", "output_tokens", "ttft_ms", "itl_ms"))


def test_the_profile_gives_a_simulation(cli, assert_kept):
    answer = cli("simulate", "--profile", PROFILE, "--requests", 3, "--json").json
    assert_kept(figures(answer))


def test_records_replay_as_a_trace(cli, rows):
    flags = ["--profile", PROFILE, "--trace", records("simulate"), "--out", "again.jsonl"]
    assert cli("simulate", *flags).status == 0
    stored = sorted(row["input_tokens"] for row in rows(records("simulate")))
    assert sorted(row["input_tokens"] for row in rows("again.jsonl")) == stored
