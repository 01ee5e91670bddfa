"""Checking that every scripted stream is recorded as its case says."""

from pathlib import Path

from tests.support.replay_stream import load_case

CASES = [load_case(path) for path in sorted(Path(__file__).parent.glob("streams/*.json"))]
_TOLERANCE_MS = 38  # Writes are 80 ms apart, so this picks out one of them.
_TRIES = 5


def check_records(record_all):
    """`record_all(cases)` gives a record for each.

    A wrong pick of the first token is wrong every time, but a pause of the host strikes at random.
    So a case whose times are off is replayed. Any other difference fails at once.
    """
    cases = CASES
    for _ in range(_TRIES):
        pairs = zip(cases, record_all(cases), strict=True)
        cases = [case for case, record in pairs if not _is_on_time(case, record)]
        if not cases:
            return
    raise AssertionError(f"Never on time: {[case['name'] for case in cases]}")


def _is_on_time(case, record):
    is_on_time = True
    for name, expected in case["expect"].items():
        found = getattr(record, name)
        if name == "buffered":  # A pause makes a live stream land at once.
            is_on_time &= found == expected
        elif name.endswith("_ms") and expected is not None:
            is_on_time &= abs(found - record.headers_ms - expected) < _TOLERANCE_MS
        else:
            assert found == expected, (case["name"], name)
    return is_on_time
