"""Comparing what ttft gives now with what the release gave."""

import gzip
import json
import re
from functools import cache
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")
EXPECTED = Path(__file__).with_name("expected")
PROFILE = STORED / "profile.json"
# The keys of these objects are data, such as a kind of failure or a batch size.
_MAPS = {"failures", "skipped", "itl_ms_by_batch"}


def records(writer):
    return STORED / f"{writer}.jsonl.gz"


def key_paths(value, prefix=""):
    """Every key of a JSON value, spelt as `steps[].ttft_ms.p50`."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.{key}" if prefix else key
            paths.add(path)
            if key not in _MAPS:
                paths |= key_paths(item, path)
    return paths


def series(page):
    """A Prometheus page's samples as `name` and `name{label}`, and its types."""
    found = set(re.findall(r"^# TYPE (ttft_\w+ \w+)$", page, re.MULTILINE))
    for name, labels in re.findall(r"^(ttft_\w+)(\{.*\})? ", page, re.MULTILINE):
        found.add(name)
        found.update(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))
    return {each for each in found if "_created" not in each}


def losses(released, current, path=""):
    """What is gone or changed. A set may gain members and a dict keys; the rest must be equal."""
    if isinstance(current, set):
        yield from (f"{path}: {member} is gone" for member in released if member not in current)
    elif isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from losses(value, current[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(released, list) and isinstance(current, list):
        if len(released) != len(current):
            yield f"{path} had {len(released)} items, and has {len(current)}"
        for index, (old, new) in enumerate(zip(released, current, strict=False)):
            yield from losses(old, new, f"{path}/{index}")
    elif not _is_same(released, current):
        yield f"{path} was {released!r}, and is {current!r}"


def _is_same(released, current):
    if isinstance(released, float):
        # The last of three decimals may round either way.
        return current == pytest.approx(released, rel=0, abs=0.0011)
    return current == released


@cache
def _expected(topic):
    (path,) = EXPECTED.glob(f"{topic}.json*")
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def assert_kept(topic, name, current):
    found = list(losses(_expected(topic)[name], current))
    assert not found, "\n".join(found[:20])
