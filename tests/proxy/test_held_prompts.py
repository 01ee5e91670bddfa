import tracemalloc

from ttft.apis.segments import Segment
from ttft.mend.showing import BeforeAndAfter
from ttft.proxy.held_prompts import HeldPrompts


def prompt(*texts):
    return [Segment(f"messages[{n}].content", "user", text) for n, text in enumerate(texts)]


def test_what_turns_share_is_held_once():
    held = HeldPrompts(max_bytes=200_000)
    for serial in range(50):
        list(
            held.hold_in_steps(
                serial, prompt("x" * 100_000, str(serial)), {"x-api-key": "dummy", "accept": "*"}
            )
        )
    assert held.get(0) == (prompt("x" * 100_000, "0"), ["dummy"], None)
    held.drop_before(50)
    assert held.size_bytes == 0 and held.get(49) is None


def test_a_mended_prompts_other_version_counts_toward_the_cap_and_is_let_go():
    held = HeldPrompts(max_bytes=100_000)
    for serial in range(5):
        sides = BeforeAndAfter(prompt(f"{serial}" * 40_000), prompt("sent"))
        list(held.hold_in_steps(serial, sides.after, {}, sides))
    assert held.get(4).mended == sides and held.get(3) and not held.get(2)
    held.drop_before(5)
    assert held.size_bytes == 0


def test_real_memory_stays_within_the_cap():
    cap_bytes = 1 << 20
    tracemalloc.start()
    held = HeldPrompts(cap_bytes)
    for serial in range(300):
        texts = (f"{serial} {n} " + "é😀" * n for n in range(100))
        list(held.hold_in_steps(serial, prompt(*texts), {}))
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert cap_bytes / 2 < used_bytes < cap_bytes and held.get(299) and not held.get(0)


def test_a_prompt_larger_than_the_cap_is_not_held_and_costs_no_other_its_place():
    held = HeldPrompts(max_bytes=10_000)
    list(held.hold_in_steps(0, prompt("small"), {}))
    list(held.hold_in_steps(1, prompt("x" * 20_000), {}))
    assert held.get(0) and not held.get(1)
