"""Our sentences put commands and settings between backticks. A writer sets those as code."""

import re
from typing import NamedTuple

# A run of backticks, as in a quoted code fence, opens nothing.
_CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)")


class Piece(NamedTuple):
    text: str  # Still plain text, which the writer escapes.
    is_code: bool


def pieces_of(sentence: str) -> list[Piece]:
    parts = _CODE.split(sentence)
    return [Piece(text, is_code=index % 2 == 1) for index, text in enumerate(parts) if text]
