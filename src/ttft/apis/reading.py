"""What one streamed answer has shown so far, in terms that all APIs share."""

from bisect import bisect_left

from ttft.record.record import ServerTimings

_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"

# This many token events in one instant can't have been generated live.
BUFFERED_EVENTS = 12
INSTANT_NS = 1_000_000
_CLUMP_TOKENS = 8  # Speculative decoding and a busy reader both give fewer at once.
# Reasons for stopping by which a server says that it broke an answer off. A gateway passes one
# API's reasons on in another, so all are read alike. A cap or a filter ends an answer properly.
_BROKEN_OFF = (
    "error",
    "failed",
    "abort",
    "aborted",
    "cancelled",
    "insufficient_system_resource",  # DeepSeek
    "malformed_function_call",  # Gemini
    "unexpected_tool_call",  # Gemini
)


class Reading:
    """The parser sets `now_ns`, then an API's reader reports what an event held."""

    def __init__(self) -> None:
        self.now_ns = 0
        self.has_output = False  # Whether the current event holds any.
        self.last_text: str | None = None
        self.repeated_text = ""  # The answer so far, where each event gives all of it again.
        self.token_times_ns: list[int] = []
        self.first_visible_ns: int | None = None
        self.reasoning_events = 0
        self.has_action = False
        self.texts: list[str] | None = None  # Given a list, the answer is kept in it.

        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.server: ServerTimings | None = None

        self.ended = False
        self.error: str | None = None
        self.error_status: int | None = None

        self._in_think = False
        self._think_settled = False  # No later closing tag can turn text into thinking.
        self._held = ""  # Text that may be the start of a tag.
        self._held_ns = 0

    def on_reasoning(self) -> None:
        self.has_output = self._think_settled = True
        self.reasoning_events += 1

    def on_action(self) -> None:
        """A tool call or a refusal: visible, though it isn't answer text."""
        self.has_output = self.has_action = self._think_settled = True
        if self.first_visible_ns is None:
            self.first_visible_ns = self.now_ns

    def on_bare_refusal(self) -> None:
        """A refusal with no text is the user's first sight of an answer, if nothing came before."""
        if self.first_visible_ns is None:
            self.on_action()

    def on_text(self, text: str) -> None:
        self.has_output, self.last_text = True, text
        if self.texts is not None:
            self.texts.append(text)
        if self.first_visible_ns is None:
            if self._in_think:
                self.reasoning_events += 1
                self._look_for_close(text)
            else:
                self._look_for_visible(text)
        elif not self._think_settled and (self._held or "<" in text):
            # Some templates put the opening tag in the prompt, so only the closing one shows.
            self._look_for_close(text)

    def on_stop_reason(self, reason: object) -> None:
        if isinstance(reason, str) and reason.lower() in _BROKEN_OFF:
            self.error = f"the answer finished with reason {reason!r}"

    def on_end(self) -> None:
        self.ended = True
        if self.first_visible_ns is None and self._held and not self._in_think:
            self.first_visible_ns = self._held_ns

    def _look_for_visible(self, text: str) -> None:
        if not self._held:
            self._held_ns = self.now_ns
        text, self._held = (self._held + text).lstrip(), ""
        if text.startswith(_THINK_OPEN):
            self._in_think = True
            self.reasoning_events += 1
            self._look_for_close(text)
        elif _THINK_OPEN.startswith(text):
            self._held = text
        else:
            self.first_visible_ns = self._held_ns
            if not self._think_settled:
                self._look_for_close(text)

    def _look_for_close(self, text: str) -> None:
        text, self._held = self._held + text, ""
        before, closed, after = text.partition(_THINK_CLOSE)
        if not self._in_think and _THINK_OPEN in before:
            self._think_settled = True  # The answer merely talks about such tags.
        elif closed:
            self.reasoning_events = len(self.token_times_ns) + 1
            self._in_think, self._think_settled, self.first_visible_ns = False, True, None
            self._look_for_visible(after)
        elif "<" in text[-len(_THINK_CLOSE) :]:
            self._held = text[text.rindex("<") :]

    @property
    def only_counts_text(self) -> bool:
        """Whether more text, unless it holds a tag, would add nothing but its time."""
        return self.first_visible_ns is not None and not self._held and self.texts is None

    @property
    def buffered(self) -> bool:
        times = self.token_times_ns
        return len(times) >= BUFFERED_EVENTS and times[BUFFERED_EVENTS - 1] - times[0] < INSTANT_NS

    @property
    def tokens_with_first(self) -> int | None:
        """If many came together. Where events hold several, usage gives their mean size."""
        times = self.token_times_ns
        if not times:
            return None
        events = bisect_left(times, times[0] + INSTANT_NS)
        hidden_tokens = 0 if self.reasoning_events else self.reasoning_tokens or 0
        tokens_an_event = max(((self.output_tokens or 0) - hidden_tokens) / len(times), 1)
        tokens = round(events * tokens_an_event)
        return tokens if tokens >= _CLUMP_TOKENS else None
