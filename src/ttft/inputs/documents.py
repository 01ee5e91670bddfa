"""Reading JSON values that stand one after another, or in one array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ttft.errors import InputError
from ttft.record.record import MAX_LINE_CHARS

MAX_NESTING = 64
# With comment lines, and the fences of a block copied from Markdown.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*)*+")


def json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Yield each value with the line on which it starts, from JSON Lines or from one array."""
    return values_in(iter([text]), path)


def values_in(blocks: Iterator[str], path: Path) -> Iterator[tuple[int, object]]:
    """The same from a file of any size, whose values are of up to 16 MiB each."""
    decoder = json.JSONDecoder()
    text = next(blocks, "")
    line, counted_to = 1, 0
    position = _skip(text, 0)
    in_array = was_in_array = text.startswith("[", position)
    if in_array:
        position += 1
    while True:
        position = _skip(text, position)
        line += text.count("\n", counted_to, position)
        counted_to = position
        if position < len(text) and was_in_array and not in_array:
            raise InputError(f"{path}, line {line}: expected an object a line, not a list.")
        if in_array and text.startswith("]", position):
            in_array, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            rest = text[position:]
            # A fault lies on some line; only one in the last can be mended by reading on.
            may_be_cut = "\n" not in text[error.pos :].rstrip()
            if may_be_cut and (more := next(blocks, "")):
                if len(rest) > MAX_LINE_CHARS:
                    raise InputError(
                        f"{path}, line {line}: longer than the limit of 16 MiB."
                    ) from None
                text, position, counted_to = rest + more, 0, 0
                continue
            if not rest and not in_array:
                return
            # A value cut short is noticed only on the next line, so name where it began.
            fault = f"not valid JSON ({error.msg})" if rest else "the JSON array is never closed"
            raise InputError(f"{path}, line {line}: {fault}.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: nested too deeply, or a huge number.") from None
        yield line, value


def from_first_value(text: str) -> str:
    """The text from where its JSON would begin."""
    return text[_skip(text, 0) :]


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
