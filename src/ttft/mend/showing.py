"""A request before and after its mends, as parts that can be set side by side."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from ttft.apis.request import Body
from ttft.apis.segments import INSTRUCTION_FIELDS, PROMPT_FIELDS, TOOLS, Segment, segments_of
from ttft.mend.order import tool_names

_IN_SEGMENTS = (*INSTRUCTION_FIELDS, *PROMPT_FIELDS, "tools", "functions")


class BeforeAndAfter(NamedTuple):
    before: list[Segment]
    after: list[Segment]


def before_and_after(
    before: Body,
    after: Body,
    segments_before: Sequence[Segment] = (),
    segments_after: Sequence[Segment] = (),
) -> BeforeAndAfter:
    """The prompt, and then each other field that differs. Segments are found if not given."""
    sides = BeforeAndAfter(
        list(segments_before or segments_of(before)), list(segments_after or segments_of(after))
    )
    fields = [n for n in after if n not in _IN_SEGMENTS and after[n] is not before.get(n)]
    is_shuffled = tool_names(before) != tool_names(after)
    was_marked = any(each.is_breakpoint for each in sides.before)
    for body, parts in zip((before, after), sides, strict=True):
        if is_shuffled and parts[0].role == TOOLS:  # Names say more than lines of moved JSON.
            parts[0] = Segment("order of the tools", "", ", ".join(tool_names(body)))
        if not was_marked and (marked := [each.where for each in parts if each.is_breakpoint]):
            parts.append(Segment("cache breakpoints", "", "\n".join(marked)))
        for name in filter(body.__contains__, fields):
            parts.append(Segment(name, "", json.dumps(body[name], ensure_ascii=False)))
    return sides
