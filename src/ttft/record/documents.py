"""Reading a user's file of text, or of JSON values one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ttft.errors import InputError
from ttft.record.file import open_text

MAX_FILE_CHARS = 1 << 28
MAX_NESTING = 64
# With comment lines, and the fences of a block copied from Markdown.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]|(?:#|//|```).*)*+")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        try:
            text = file.read(MAX_FILE_CHARS + 1)
        except (OSError, EOFError) as error:
            raise InputError(f"{path} is damaged ({error}).") from None
    if len(text) > MAX_FILE_CHARS:
        raise InputError(f"{path} is larger than the limit of 256 MiB. Use a sample of it.")
    return text


def json_values(text: str, path: Path) -> Iterator[tuple[int, object]]:
    """Yield each value with the line on which it starts, from JSON Lines or from one array."""
    decoder, line, counted_to = json.JSONDecoder(), 1, 0
    position = _skip(text, 0)
    in_array = text.startswith("[", position)
    position += in_array
    while (position := _skip(text, position)) < len(text):
        line += text.count("\n", counted_to, position)
        counted_to = position
        if in_array and text[position] == "]":
            if _skip(text, position + 1) < len(text):
                raise InputError(f"{path}, line {line}: expected an object a line, not a list.")
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A value cut short is noticed only on the next line, so name where it began.
            raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: nested too deeply, or a huge number.") from None
        yield line, value
    if in_array:
        raise InputError(f"{path}, line {line}: the JSON array is never closed.")


def from_first_value(text: str) -> str:
    """The text from where its JSON would begin."""
    return text[_skip(text, 0) :]


def _skip(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
