import pytest

from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.segments import segments_of
from ttft.diagnose.prompts.difference import (
    MAX_STRETCHES,
    Fate,
    fingerprint_difference,
    text_difference,
)
from ttft.workload.text import WORDS

LONG = " ".join(WORDS * 20)[:20_000]


def chat(*texts, **fields):
    return segments_of({"messages": [{"role": "user", "content": t} for t in texts], **fields})


def changed_lines(old, new):
    lines = (line for stretch in text_difference(old, new) for line in stretch.lines)
    return [line for line in lines if line.fate in (Fate.ADDED, Fate.REMOVED)]


def test_dropped_history_is_not_taken_for_a_rewrite_of_every_message():
    stretches = text_difference(chat("a", "b", "c", "d"), chat("a", "c", "d", "e"))
    assert [(each.fate, each.parts) for each in stretches] == [
        (Fate.SAME, 1),
        (Fate.REMOVED, 1),
        (Fate.SAME, 2),
        (Fate.ADDED, 1),
    ]


def test_a_change_deep_in_one_long_line_is_found():
    old, new = chat(f"{LONG} 41 {LONG}"), chat(f"{LONG} 42 {LONG}")
    removed, added = changed_lines(old, new)
    assert (removed.marked, added.marked) == ("1", "2") and len(added.start + added.end) < 300
    fingerprints = Fingerprinter().fingerprints
    (stretch,) = fingerprint_difference(fingerprints(old), fingerprints(new))
    assert abs(stretch.changed_bytes.start - len(LONG)) < 2000 > len(stretch.changed_bytes)


@pytest.mark.parametrize(
    "line",
    [
        "Use sk-{0}{0} for it",
        "export DB_PASSWORD={0}",
        r'"arguments": "\"api_key\": \"{0}\""',
        "see postgres://me:{0}@db/main",
        "Authorization: Bearer {0}",
    ],
)
def test_credentials_are_not_shown(line):
    lines = changed_lines(chat(line.format("Zq7old9Zq")), chat(line.format("Zq7new9Zq")))
    assert len(lines) == 2 and "Zq7" not in str(lines)


def test_tools_are_compared_field_by_field_without_their_keys():
    def tools(description):
        return chat("Hi", tools=[{"description": description, "headers": {"X": "hidden"}}])

    stretches = text_difference(tools("Reads."), tools("Writes."))
    assert "hidden" not in str(stretches)
    assert [line.marked for line in changed_lines(tools("Reads."), tools("Writes."))] == [
        "Read",
        "Write",
    ]


def test_a_wholly_different_prompt_is_cut_short():
    old, new = (chat(*(f"{side} {n}\n" * 500 for n in range(200))) for side in "ab")
    *shown, rest = text_difference(old, new)
    assert (len(shown), rest.fate, rest.parts) == (MAX_STRETCHES, Fate.SKIPPED, 200 - MAX_STRETCHES)
    assert max(len(each.lines) for each in shown) < 50
