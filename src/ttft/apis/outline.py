"""A prompt as keys of its blocks, which show how much of its start it shares with another."""

from ttft.apis.segments import Segment
from ttft.apis.tokens import BYTES_PER_TOKEN, size_bytes
from ttft.schedule.replica import Outline

_BLOCK_CHARS = 256
_BLOCK_GROWTH = 64
_GROWING_FROM_CHARS = _BLOCK_CHARS * _BLOCK_GROWTH


def outline_of(scope: str, segments: list[Segment]) -> Outline:
    """Prompts of different scopes share nothing."""
    blocks, ends = [hash(scope)], [0.0]
    for segment in segments:
        text, before = segment.text, ends[-1]
        if not text:
            continue
        start, end, chars = 0, _BLOCK_CHARS, len(text)
        per_char = size_bytes(text) / chars / BYTES_PER_TOKEN
        while end < chars:  # Blocks grow along a long text, so that it has few.
            blocks.append(hash(text[start:end]))
            ends.append(before + end * per_char)
            start = end
            end += _BLOCK_CHARS if end < _GROWING_FROM_CHARS else end // _BLOCK_GROWTH
        blocks.append(hash(text[start:]))
        ends.append(before + chars * per_char)
    return Outline(blocks, ends)
