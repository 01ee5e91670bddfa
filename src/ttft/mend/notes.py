"""The words that a model reads in the place of moved text, and with its current value."""

from collections import Counter
from collections.abc import Iterable

from ttft.mend.differences import PARAGRAPH_BREAK, differences

_QUOTED_CHARS = 60
_LEAST_LISTED_CHARS = 600  # A shorter text is given whole, which is plainer.
_MOST_LISTED_SHARE = 0.8
_PLAINER_FACTOR = 1.5  # Whole paragraphs are easier to read than their lines, and worth more room.


def name_of_stretch(number: int) -> str:
    return f"Part {number}"


def name_of_message(text: str, texts_before: Iterable[str]) -> str:
    """No two texts get the same."""
    opening = _quoted(text)
    if alike := sum(_quoted(each) == opening for each in texts_before):
        return f'Number {alike + 1} of the texts above that begin "{opening}"'
    return f'The message above that begins "{opening}"'


def placeholder(name: str) -> str:
    return f"[{name} is given later.]"


def update(name: str, known: str | None, current: str) -> str:
    """What takes the model from the version that it has read, if any, to the current one."""
    if known and len(current) >= _LEAST_LISTED_CHARS:
        changes, by_line = _changed_paragraphs(known, current), _changed_lines(known, current)
        if len(changes) > _PLAINER_FACTOR * len(by_line):
            changes = by_line
        listed = f"[{name} has changed.]\n{changes}[End of changes.]\n"
        if len(listed) <= _MOST_LISTED_SHARE * len(current):
            return listed
    if not current.strip():
        return f"[{name} is now empty.]\n"
    heading = f"[{name}:]" if known is None else f"[{name} is now only this:]"
    return f"{heading}\n{current.rstrip()}\n"


def note_of(updates: list[str]) -> str:
    return "".join(updates) + "\n"


def _changed_lines(known: str, current: str) -> str:
    parts = []
    for each in differences(known, current):
        if gone := known[each.old_start : each.old_end].strip("\n"):
            parts.append(f"[No longer true:]\n{gone}\n")
        if come := current[each.new_start : each.new_end].strip("\n"):
            before = _last_words(current[: each.new_start])
            parts.append(f'[New, after "{before}":]\n{come}\n' if before else f"[New:]\n{come}\n")
    return "".join(parts)


def _changed_paragraphs(known: str, current: str) -> str:
    """As a map has one for each file. A first line that no other has can stand for a paragraph."""
    gone: list[str] = []
    come: list[str] = []
    for each in differences(known, current, by_paragraph=True):
        gone += _paragraphs(known[each.old_start : each.old_end])
        come += _paragraphs(current[each.new_start : each.new_end])
    headings = Counter(map(_first_line, _paragraphs(known)))
    headings |= Counter(map(_first_line, _paragraphs(current)))
    replaced = {line for line in map(_first_line, come) if headings[line] == 1}
    retracted = [
        each if headings[_first_line(each)] > 1 else _first_line(each)
        for each in gone
        if _first_line(each) not in replaced
    ]
    parts = []
    if retracted:
        parts += ["[The paragraphs that begin like this are gone:]", *retracted]
    if come:
        heading = "[These are new, and replace any with the same first line:]"
        parts += [heading, PARAGRAPH_BREAK.join(come)]
    return "".join(part + "\n" for part in parts)


def _paragraphs(text: str) -> list[str]:
    return list(filter(None, (each.strip("\n") for each in text.split(PARAGRAPH_BREAK))))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _last_words(text: str) -> str:
    lines = reversed(text[-_LEAST_LISTED_CHARS:].splitlines())
    worded = next((line for line in lines if any(map(str.isalnum, line))), "")
    return worded.strip()[-_QUOTED_CHARS:]


def _quoted(text: str) -> str:
    return _first_line(text[:_LEAST_LISTED_CHARS].lstrip())[:_QUOTED_CHARS]
