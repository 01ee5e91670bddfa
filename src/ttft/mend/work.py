"""How much of a prompt a server computed: by its own count, or else by the time that it took."""

from typing import NamedTuple

from ttft.record.record import Record

_LEAST_TIMED_TOKENS = 256  # In a shorter prefill, fixed costs hide the rate.


class Work(NamedTuple):
    prompt_tokens: float
    computed_tokens: float
    token_ms: float  # 0 until a prefill has shown it.
    is_counted: bool

    @property
    def reused_tokens(self) -> float:
        return self.prompt_tokens - self.computed_tokens


class WorkGauge:
    """For one model on one server."""

    def __init__(self) -> None:
        self._token_ms = 0.0

    def work_of(self, record: Record, estimated_tokens: float) -> Work:
        prompt_tokens = record.input_tokens or estimated_tokens
        prefill_ms = _prefill_ms(record)
        most_tokens = max(prompt_tokens - (record.cached_tokens or 0), 0)
        if most_tokens >= _LEAST_TIMED_TOKENS:
            # The slowest prompt is the one of which least was cached unseen.
            self._token_ms = max(self._token_ms, prefill_ms / most_tokens)
        is_counted, computed_tokens = record.cached_tokens is not None, most_tokens
        if self._token_ms and not is_counted:
            computed_tokens = min(prefill_ms / self._token_ms, most_tokens)
        return Work(prompt_tokens, computed_tokens, self._token_ms, is_counted)


def _prefill_ms(record: Record) -> float:
    if record.server and record.server.prefill_ms is not None:
        return record.server.prefill_ms
    return max((record.ttft_ms or 0) - (record.admission_ms or 0) - (record.retry_ms or 0), 0)
