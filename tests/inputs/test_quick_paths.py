"""Reading many cells at once gives what reading each alone does."""

import json

import duckdb
import numpy as np
import pytest

from ttft.inputs import tables
from ttft.inputs.cells import plain_number, plain_numbers
from ttft.inputs.sources import load

ZONES = ["", "Z", "+00:00", "-05:00", "+0530", "-08"]
STRAYS = [
    "",
    None,
    1780000000.5,
    "2026",
    "now",
    "28-05-26 10:00:00",
    "2026-13-28T20:26:40",
    "2026-05-28 20:26",
    "2026-05-28T20:26:40,5",
    "2026-05-28T20:26:40.123456789",
    "2026-05-28T20:26:40 Zürich",
    ["2026-05-28T20:26:40"],
    *(f"2026-11-01T01:30:00{zone}" for zone in ZONES),
]


@pytest.mark.parametrize("zone", ZONES)
def test_times_in_one_zone_with_a_stray_among_them(zone):
    usual = f"2026-05-28T20:26:40.117613{zone}"
    for stray in STRAYS:
        for cells in ([usual, stray, usual], [stray, usual]):
            wanted = [plain_number(cell, is_time=True) for cell in cells]
            found = plain_numbers(cells, is_time=True, may_group=False)
            np.testing.assert_array_equal(found, wanted, err_msg=str(cells))


def test_a_short_row_does_not_make_up_for_a_long_one(tmp_path):
    (path := tmp_path / "a.csv").write_text("ttft_ms,region\n100\n200,eu,300\n400,us\n")
    loaded = load([path])
    assert loaded.table["ttft_ms"].tolist() == [100, 400]
    assert loaded.skipped == {"more cells than headings": 1}


@pytest.mark.parametrize("odd_name", ["note", 'a "quoted" name'])
def test_a_field_that_first_appears_far_down(tmp_path, odd_name):
    rows = [{"ttft_ms": 100, odd_name: 1}] * 6000
    rows[4000] = {"error": "timeout"}
    rows[5500] = {"usage": {"prompt_tokens": 7}, "ttft_ms": 200}
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = load([path]).table
    assert np.flatnonzero(~table.ok).tolist() == [4000]
    assert (table["ttft_ms"][5500], table["input_tokens"][5500]) == (200, 7)


@pytest.mark.parametrize("other", ["other", "file_row_number"])
def test_a_parquet_file_in_several_batches(tmp_path, monkeypatch, other):
    monkeypatch.setattr(tables, "_PARQUET_BATCH_ROWS", 4)
    path = tmp_path / "a.parquet"
    duckdb.sql(f"SELECT range AS ttft_ms, 7 AS {other} FROM range(1, 11)").write_parquet(str(path))
    assert load([path]).table["ttft_ms"].tolist() == list(range(1, 11))
