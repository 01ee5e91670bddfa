import os
import random
import stat

import numpy as np
import pytest

from ttft.engine.cache_keys import layout_key
from ttft.engine.disk import Disk
from ttft.schedule.shelf import Shelf, Stored

TOKENS = list(range(100))


def state(tokens=TOKENS, salt=0):
    return Stored(salt, tokens, 1000, np.random.default_rng(0).integers(0, 255, 1000, np.uint8))


def disk_at(root, layout="ours", capacity=1 << 20, warn=pytest.fail):
    return Disk(root, layout, Shelf(capacity, can_cut=True), warn)


def save(root, *states, **options):
    disk = disk_at(root, **options)
    for each in states:
        disk.write(each)
    disk.close()
    return sorted(root.glob("*/*"))


def load(root, tokens=TOKENS, salt=0):
    disk = disk_at(root)
    stored = disk.shelf.prefixes.reusable(salt, tokens)[1]
    found = stored and disk.read(stored).result()
    disk.close()
    return found


def test_a_state_survives_and_is_private(tmp_path):
    (path,) = save(tmp_path, state(salt=1 << 127))
    assert (load(tmp_path, salt=1 << 127).place == state().place).all()
    assert load(tmp_path) is None
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]


def test_any_damage_is_a_miss(tmp_path):
    (path,) = save(tmp_path, state())
    whole, draw = path.read_bytes(), random.Random(0)
    for at in draw.sample(range(len(whole)), 80):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in (flipped, whole[:at], whole + whole[at:]):
            path.write_bytes(damaged)
            assert load(tmp_path) is None


def test_another_models_entry_is_a_miss(tmp_path):
    (foreign,) = save(tmp_path, state(), layout="theirs")
    (tmp_path / "ours").mkdir()
    foreign.rename(tmp_path / "ours" / foreign.name)
    assert load(tmp_path) is None


def test_the_layout_tells_models_and_settings_apart(tmp_path):
    (model := tmp_path / "model").write_bytes(b"a" * 100)
    keys = [layout_key(model, "f16"), layout_key(model, "f16"), layout_key(model, "q8_0")]
    model.write_bytes(b"a" * 99 + b"b")
    assert keys[0] == keys[1] and len({*keys, layout_key(model, "f16")}) == 3


def test_the_cap_drops_the_oldest_and_a_longer_state_replaces_its_start(tmp_path):
    prompts = [[name, *TOKENS] for name in (1, 2, 3)]
    files = save(tmp_path, *map(state, [*prompts, prompts[2] + TOKENS]), capacity=3500)
    assert len(files) == 2 and sum(path.stat().st_size for path in files) <= 3500
    found = [load(tmp_path, tokens) for tokens in prompts]
    assert [each and len(each.tokens) for each in found] == [None, 101, 201]


def test_a_disk_that_fails_is_reported_once(tmp_path):
    disk = disk_at(tmp_path, warn=(warnings := []).append)
    (tmp_path / "ours").rmdir()
    (tmp_path / "ours").touch()  # So the folder can't be made again.
    for name in (1, 2):
        disk.write(state([name, *TOKENS]))
    disk.close()
    assert len(warnings) == 1 and "Can't write" in warnings[0]


def test_a_later_shard_is_part_of_the_layout(tmp_path):
    first, second = (tmp_path / f"m[1]-0000{number}-of-00002.gguf" for number in (1, 2))
    first.write_bytes(b"a")
    second.write_bytes(b"b")
    before = layout_key(first)
    os.utime(second, ns=(1, 1))
    assert layout_key(first) != before
