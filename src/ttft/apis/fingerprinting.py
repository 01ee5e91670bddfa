"""Keyed digests of a prompt, which show what it shares with another and nothing of its text."""

import hashlib
import re
import secrets
from collections.abc import Generator, Iterator, Sequence
from itertools import islice

import msgspec

from ttft.apis.segments import TOOLS, Segment
from ttft.apis.tokens import size_bytes
from ttft.record.record import DIGEST_CHARS, Fingerprint
from ttft.record.scrubbing import is_secret
from ttft.record.tool_digests import UNNAMED, ToolDigest, tools_line

# Within these limits, a part's digests depend on its own text alone.
FINE_CHARS = 1 << 20  # Of the prompt. Past it, a part has one digest.
MAX_PARTS = 4096  # The last stands for all that follow.
MAX_TOOLS = 256  # Those after them are in the fingerprints alone.

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")
_REMEMBERED_TOOL_LISTS = 64
_DIGESTS_A_STEP = 64
_LEAST_PIECE_BYTES = 128
_MOST_PIECE_BYTES = 384
_REMEMBERED_CHARS = 4 << 20  # Of digests, for about 128 MiB of prompts.
_MIXER = 0x9E3779B97F4A7C15
_MIXER_BYTES = 8
_LIKELY_LOWEST = range(8)  # Of 256 random bytes, in all but 1 case of 3,000.


def new_key() -> bytes:
    return secrets.token_bytes(16)


class Fingerprinter:
    """Only digests under one key can be compared.

    The key is never stored, so that nobody can test a guess at a prompt against a record.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._keyed = hashlib.blake2b(digest_size=DIGEST_CHARS // 2, key=key or new_key())
        # By the hash of a part, as a conversation sends its parts again on every turn.
        self._remembered: dict[int, str] = {}
        self._remembered_chars = 0
        self._tool_lines: dict[int, str] = {}

    def digest(self, data: bytes) -> str:
        hasher = self._keyed.copy()
        hasher.update(data)
        return hasher.hexdigest()

    def fingerprints(self, segments: Sequence[Segment]) -> list[Fingerprint]:
        """Their sizes sum to that of the whole prompt."""
        steps = self.in_steps(segments)
        while True:
            try:
                next(steps)
            except StopIteration as end:
                found: list[Fingerprint] = end.value
                return found

    def in_steps(self, segments: Sequence[Segment]) -> Generator[None, None, list[Fingerprint]]:
        """The same, for a caller that has other things to do meanwhile."""
        if len(segments) > MAX_PARTS:
            *kept, last = segments[:MAX_PARTS]
            text = "".join(each.text for each in segments[len(kept) :])
            segments = [*kept, last._replace(text=text)]
        found = []
        left_chars = FINE_CHARS
        for where, role, text, _ in segments:
            fine, rest = text[:left_chars], text[left_chars:]
            left_chars -= len(fine)
            if fine:
                digests = self._known_digests(fine) or (yield from self._new_digests(fine))
                found.append(Fingerprint(where, size_bytes(fine), digests, role))
            if data := rest.encode(errors="replace"):
                found.append(Fingerprint(where, len(data), self.digest(data), role))
            if len(found) % _DIGESTS_A_STEP == 0:
                yield
        return found

    def tool_digests(self, segments: Sequence[Segment]) -> str | None:
        """Enough to name the tool that changed."""
        if not segments or segments[0].role != TOOLS:
            return None
        text = segments[0].text
        if (line := self._tool_lines.get(hash(text))) is None:
            if len(self._tool_lines) >= _REMEMBERED_TOOL_LISTS:
                self._tool_lines = {}
            tools = islice(_definitions(msgspec.json.decode(text)), MAX_TOOLS)
            line = self._tool_lines[hash(text)] = tools_line(map(self._tool_digest, tools))
        return line or None

    def _tool_digest(self, tool: dict[str, object]) -> ToolDigest:
        name = tool.get("name") or tool.get("type")  # A provider's own tool may have only a type.
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or is_secret("", name):
            name = UNNAMED
        rest = {key: value for key, value in tool.items() if key != "description"}
        return ToolDigest(
            name=name,
            description=self.digest(msgspec.json.encode(tool.get("description"))),
            parameters=self.digest(msgspec.json.encode(rest)),
        )

    def _known_digests(self, text: str) -> str | None:
        if len(text) <= _LEAST_PIECE_BYTES // 2:
            return self.digest(text.encode(errors="replace"))
        return self._remembered.get(hash(text))

    def _new_digests(self, text: str) -> Generator[None, None, str]:
        of_pieces = map(self.digest, _pieces(text.encode(errors="replace")))
        digests = ""
        while more := "".join(islice(of_pieces, _DIGESTS_A_STEP)):
            digests += more
            if len(more) == _DIGESTS_A_STEP * DIGEST_CHARS:
                yield
        if self._remembered_chars > _REMEMBERED_CHARS:
            self._remembered = {}
            self._remembered_chars = 0
        self._remembered[hash(text)] = digests
        self._remembered_chars += max(len(digests), _LEAST_PIECE_BYTES)  # An entry has a cost too.
        return digests


def _definitions(tools: list[object]) -> Iterator[dict[str, object]]:
    """OpenAI's chat wraps each tool, and Gemini gives them in lists."""
    for tool in tools:
        if not isinstance(tool, dict):
            continue
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")
        if isinstance(declared, list):
            yield from (each for each in declared if isinstance(each, dict))
        elif isinstance(function := tool.get("function"), dict):
            yield function
        else:
            yield tool


def _pieces(data: bytes) -> Iterator[bytes]:
    """Cut where the text itself says, so that the pieces behind an edit come out as before."""
    start = 0
    if len(data) > _MOST_PIECE_BYTES:
        # One long multiplication makes each byte a hash of the few before it.
        product = int.from_bytes(data, "little") * _MIXER
        hashes = product.to_bytes(len(data) + _MIXER_BYTES, "little")
        while start + _MOST_PIECE_BYTES < len(data):
            end = _lowest_at(hashes, start + _LEAST_PIECE_BYTES, start + _MOST_PIECE_BYTES)
            yield data[start:end]
            start = end
    yield data[start:]


def _lowest_at(values: bytes, start: int, end: int) -> int:
    for value in _LIKELY_LOWEST:  # Far quicker than `min`.
        if (index := values.find(value, start, end)) >= 0:
            return index
    return values.find(min(values[start:end]), start, end)
