"""How one prompt differs from another, in words."""

from collections.abc import Sequence

from ttft.diagnose.prompts.difference import Fate, Stretch
from ttft.render.blocks import Difference, PromptStretch
from ttft.units import counted

_ROLES = {"result": "tool result", "tools": ""}


def difference_block(stretches: Sequence[Stretch], is_between_turns: bool = True) -> Difference:
    shown = []
    for number, stretch in enumerate(stretches):
        title = stretch.first_place
        if stretch.last_place != stretch.first_place:
            title += f" to {stretch.last_place}"
        role = _ROLES.get(stretch.role, stretch.role)
        is_stranded = is_between_turns and number > 0
        facts = [role, counted(stretch.size_bytes, "byte"), _fate(stretch, is_stranded)]
        note = " · ".join(filter(None, facts))
        shown.append(PromptStretch(stretch.fate, title, note, stretch.lines))
    return Difference(shown)


def _fate(stretch: Stretch, is_stranded: bool) -> str:
    if stretch.fate is Fate.SAME:
        return "the same, but behind a change" if is_stranded else "the same"
    if stretch.fate is Fate.SKIPPED:
        return f"{counted(stretch.parts, 'more part')}, not shown"
    if changed := stretch.changed_bytes:
        return f"changed somewhere between bytes {changed.start:,} and {changed.stop:,}, roughly"
    return stretch.fate.value
