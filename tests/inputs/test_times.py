import json
from datetime import UTC, datetime, timedelta

import pytest

from ttft.errors import InputError
from ttft.inputs.logged import read_logged
from ttft.inputs.reference import choose_reference
from ttft.inputs.sources import load
from ttft.inputs.times import spelled_times
from ttft.inputs.traces import read_trace


def unix_s(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


def as_table(folder, times):
    rows = "".join(f'"{time}",100,5,5\n' for time in times)
    (path := folder / "a.csv").write_text(f"timestamp,ttft_ms,input_tokens,output_tokens\n{rows}")
    return path


def as_bodies(folder, times):
    rows = "".join(json.dumps({"timestamp": time, "prompt": "hi"}) + "\n" for time in times)
    (path := folder / "a.jsonl").write_text(f"\n{rows}")
    return path


READERS = {
    "table": lambda folder, times: load([as_table(folder, times)]).table.due_at.tolist(),
    "trace": lambda folder, times: [job.due_s for job in read_trace(as_table(folder, times), 1, 1)],
    "bodies": lambda folder, times: [each.at_s for each in read_logged(as_bodies(folder, times))],
}


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-14T18:05:07.25Z",
        "2026-03-14 19:05:07.25 +0100",
        "2026-03-14 19:05:07.25 Europe/Berlin",
        "2026/03/14 18:05:07.25 UTC",
        "14.03.2026 18:05:07,25",
        "3/14/26 6:05:07.25 PM",
        "Sat, 14 Mar 2026 18:05:07.25 GMT",
    ],
)
def test_one_moment_in_many_spellings(text):
    assert spelled_times([text], str).tolist() == [unix_s(2026, 3, 14, 18, 5, 7) + 0.25]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"])
def test_a_later_13th_settles_the_order_of_earlier_dates(tmp_path, reader, form):
    moments = [datetime(2026, 2, 11) + timedelta(seconds=4001 * n) for n in range(50)]
    found = READERS[reader](tmp_path, [moment.strftime(form) for moment in moments])
    start_s = 0 if reader == "trace" else unix_s(2026, 2, 11)
    assert found == [start_s + 4001 * n for n in range(50)]


@pytest.mark.parametrize("reader", ["trace", "bodies"])
def test_an_order_that_matters_is_never_guessed_without_a_verdict(tmp_path, reader):
    with pytest.raises(InputError, match=r"line 3: '02/01/2026 10:00' could have .* as 2024-01-31"):
        READERS[reader](tmp_path, ["01/01/2026 10:00", "02/01/2026 10:00"])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"])
def test_a_log_that_runs_through_midnight_settles_the_order(tmp_path, reader, form):
    moments = [datetime(2026, 3, 4, 10) + timedelta(seconds=2001 * n) for n in range(50)]
    found = READERS[reader](tmp_path, [moment.strftime(form) for moment in moments])
    start_s = 0 if reader == "trace" else unix_s(2026, 3, 4, 10)
    assert found == [start_s + 2001 * n for n in range(50)]
    assert not load([as_table(tmp_path, [moment.strftime(form) for moment in moments])]).warnings


def test_a_date_that_is_sure_settles_the_order_of_one_an_hour_later(tmp_path):
    times = ["2026-01-02 09:00", "02/01/2026 10:00"]
    assert READERS["trace"](tmp_path, times) == [0, 3600]
    assert READERS["table"](tmp_path, times) == [unix_s(2026, 1, 2, 9), unix_s(2026, 1, 2, 10)]


@pytest.mark.parametrize(("order", "month", "day"), [("dmy", 1, 2), ("mdy", 2, 1)])
def test_a_table_owns_up_to_a_guessed_order_with_a_flag_that_works(tmp_path, order, month, day):
    path = as_table(tmp_path, ["01/01/2026 10:00", "02/01/2026 10:00"])
    (guess,) = load([path]).guesses
    assert (
        "line 3: '02/01/2026 10:00' could have the day or the month first; took the day"
        in guess.text
    )
    assert f"--column due_at_{order}=timestamp" in guess.text
    loaded = load([path], {f"due_at_{order}": "timestamp"})
    assert (loaded.table.due_at[1], loaded.warnings) == (unix_s(2026, month, day, 10), [])


def test_a_named_zone_changes_its_offset_within_a_day():
    texts = [f"2026-03-29 {hour}:30:00 Europe/Berlin" for hour in ("01", "03")]
    assert spelled_times(texts, str).tolist() == [unix_s(2026, 3, 29, h, 30) for h in (0, 1)]


def test_a_reader_that_needs_no_times_takes_any(tmp_path):
    path = as_bodies(tmp_path, ["01/01/2026 10:00", "02/01/2026 10:00"])
    assert choose_reference(path).input_tokens == 1


@pytest.mark.parametrize(("date", "month", "day"), [("01/02/2026", 1, 2), ("01.02.2026", 2, 1)])
def test_one_days_rows_are_read_with_a_warning(tmp_path, date, month, day):
    loaded = load([as_table(tmp_path, [f"{date} 10:00:00", f"{date} 10:00:30"])])
    start_s = unix_s(2026, month, day, 10)
    assert loaded.table.due_at.tolist() == [start_s, start_s + 30]
    (warning,) = loaded.warnings
    assert f"line 2: '{date} 10:00:00' could have the day or the month first" in warning


def test_day_numbers_are_named_with_a_flag_that_works(tmp_path):
    path = as_table(tmp_path, [46_023.5, 46_023.75])
    loaded = load([path])
    assert loaded.table.due_at.tolist() == [unix_s(2026, 1, 1, 12), unix_s(2026, 1, 1, 18)]
    assert "--column due_at_s=timestamp" in loaded.warnings[0]
    assert load([path], {"due_at_s": "timestamp"}).table.due_at.tolist() == [46_023.5, 46_023.75]


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M:%S", "%Y/%m/%d %H:%M:%S", "%Y-%m-%d %H:%M:%S"])
def test_thousands_of_dates_with_an_impossible_one(tmp_path, form):
    texts = [(datetime(2026, 3, 14) + timedelta(seconds=n)).strftime(form) for n in range(2000)]
    loaded = load([as_table(tmp_path, [*texts[1:], texts[0].replace("14", "32")])])
    assert loaded.table.due_at.tolist() == [unix_s(2026, 3, 14) + n for n in range(1, 2000)]
    assert loaded.skipped == {"an unreadable timestamp": 1}
