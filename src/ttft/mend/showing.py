"""What a mend changed in a request, as a few lines for a person to read."""

import json

from ttft.apis.request import Body
from ttft.apis.segments import TOOLS, segments_of
from ttft.mend.differences import differences
from ttft.mend.order import tool_names

_MOST_LINES = 12
_LINE_CHARS = 160


def lines_changed_by(before: Body, after: Body) -> list[str]:
    """Each starts with "- " or "+ "."""
    old, new = _prompt_text(before), _prompt_text(after)
    lines = []
    for each in differences(old, new):
        gone = old[each.old_start : each.old_end].splitlines()
        come = new[each.new_start : each.new_end].splitlines()
        lines += [f"- {line}" for line in gone if line and line not in come]
        lines += [f"+ {line}" for line in come if line and line not in gone]
    lines = lines or _changed_fields(before, after)
    shown = [line if len(line) <= _LINE_CHARS else line[:_LINE_CHARS] + "…" for line in lines]
    left_out = len(shown) - _MOST_LINES
    return [*shown[:_MOST_LINES], f"… and {left_out:,} more"] if left_out > 0 else shown


def _prompt_text(body: Body) -> str:
    texts = [each.text for each in segments_of(body) if each.role != TOOLS]
    return "\n".join([f"tools: {', '.join(tool_names(body))}", *texts])


def _changed_fields(before: Body, after: Body) -> list[str]:
    """Where the prompt's words are the same."""
    if marked := [each.where for each in segments_of(after) if each.is_breakpoint]:
        was_marked = any(each.is_breakpoint for each in segments_of(before))
        if not was_marked:
            return [f"+ a breakpoint at {where}" for where in marked]
    lines = []
    for name, value in after.items():
        old, new = (json.dumps(each, ensure_ascii=False) for each in (before.get(name), value))
        if old != new and len(new) > _LINE_CHARS:
            lines.append(f"+ {name}: the same, with its keys in the order of earlier requests")
        elif old != new:
            lines += [f"- {name}: {old}"] if name in before else []
            lines.append(f"+ {name}: {new}")
    return lines
