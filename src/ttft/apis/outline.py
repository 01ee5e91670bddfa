"""A prompt as keys of its blocks, which show how much of its start it shares with another."""

from ttft.apis.segments import Segment
from ttft.apis.tokens import BYTES_PER_TOKEN, size_bytes
from ttft.schedule.replica import Outline

_BLOCK_CHARS = 256
_BLOCK_GROWTH = 64


def outline_of(scope: str, segments: list[Segment]) -> Outline:
    """Prompts of different scopes share nothing."""
    outline = Outline([hash(scope)], [0.0])
    for segment in segments:
        text, before = segment.text, outline.ends[-1]
        per_char = size_bytes(text) / max(len(text), 1) / BYTES_PER_TOKEN
        start = 0
        while start < len(text):  # Blocks grow along a long text, so that it has few.
            end = min(start + max(_BLOCK_CHARS, start // _BLOCK_GROWTH), len(text))
            outline.blocks.append(hash(text[start:end]))
            outline.ends.append(before + end * per_char)
            start = end
    return outline
