"""Recent prompts, in memory only, so that the page can show what changed between two of them."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ttft.apis.segments import Segment
from ttft.mend.showing import BeforeAndAfter
from ttft.proxy.spare_time import Steps
from ttft.record.scrubbing import is_secret

MAX_HELD_BYTES = 64 << 20
# What Python spends on holding a text, a part of a prompt and a prompt, beyond their characters.
_BYTES_A_TEXT = 160
_BYTES_A_PART = 24
_BYTES_A_PROMPT = 500


class HeldPrompt(NamedTuple):
    segments: list[Segment]
    secrets: list[str]  # The request's own credentials, to be hidden if the text repeats them.
    mended: BeforeAndAfter | None = None


class _HeldParts(NamedTuple):
    """Columns, as they take a quarter of the room that a tuple for each part would."""

    places: tuple[str, ...]
    roles: tuple[str, ...]
    texts: tuple[str, ...]


class _Entry(NamedTuple):
    versions: tuple[_HeldParts, ...]  # As it was sent. If it was mended, then before and after.
    secrets: tuple[str, ...]


class _Shared:
    __slots__ = ("size_bytes", "text", "uses")

    def __init__(self, text: str) -> None:
        self.text = text
        self.size_bytes = _BYTES_A_TEXT + sys.getsizeof(text)
        self.uses = 0


class HeldPrompts:
    """Each turn repeats the last one's parts, so a text is held once. The oldest go first."""

    def __init__(self, max_bytes: int = MAX_HELD_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._shared: dict[str, _Shared] = {}

    def hold_in_steps(
        self,
        serial: int,
        segments: Sequence[Segment],
        headers: Mapping[str, str],
        mended: BeforeAndAfter | None = None,
    ) -> Steps:
        versions = (segments, *(mended or ()))
        texts = {each.text for version in versions for each in version}
        if sum(map(sys.getsizeof, texts)) > self._max_bytes:
            return
        held = []
        for version in versions:
            yield
            held.append(self._parts_of(version))
        secrets = (value for name, value in headers.items() if is_secret(name, value))
        self._entries[serial] = _Entry(
            versions=tuple(held),
            secrets=tuple(self._share(value.rpartition(" ")[2]) for value in secrets),
        )
        while self.size_bytes > self._max_bytes:
            yield
            self._drop_oldest()

    def get(self, serial: int) -> HeldPrompt | None:
        if (entry := self._entries.get(serial)) is None:
            return None
        sent, *sides = (list(map(Segment, *parts)) for parts in entry.versions)
        return HeldPrompt(sent, list(entry.secrets), BeforeAndAfter(*sides) if sides else None)

    def drop_before(self, serial: int) -> None:
        while self._entries and next(iter(self._entries)) < serial:
            self._drop_oldest()

    def _parts_of(self, segments: Sequence[Segment]) -> _HeldParts:
        self.size_bytes += _BYTES_A_PROMPT + _BYTES_A_PART * len(segments)
        return _HeldParts(
            places=tuple(self._share(each.where) for each in segments),
            roles=tuple(each.role for each in segments),
            texts=tuple(self._share(each.text) for each in segments),
        )

    def _share(self, text: str) -> str:
        if (shared := self._shared.get(text)) is None:
            self._shared[text] = shared = _Shared(text)
            self.size_bytes += shared.size_bytes
        shared.uses += 1
        return shared.text

    def _drop_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        for parts in entry.versions:
            self.size_bytes -= _BYTES_A_PROMPT + _BYTES_A_PART * len(parts.texts)
            self._release((*parts.places, *parts.texts))
        self._release(entry.secrets)

    def _release(self, texts: Sequence[str]) -> None:
        for text in texts:
            shared = self._shared[text]
            shared.uses -= 1
            if not shared.uses:
                del self._shared[text]
                self.size_bytes -= shared.size_bytes
