"""The profile: what one examination says of an endpoint, whatever the workload."""

from typing import TypeVar

from msgspec import Struct

from ttft.record.stats import Floats, Interval

PROFILE_VERSION = 1

Tokens = TypeVar("Tokens", float, Floats)


class PrefillFit(Struct, frozen=True):
    """TTFT of an uncached prompt of n tokens as a + b·n + c·n², with 95% intervals."""

    a_ms: float
    b_ms_per_token: float
    c_ms_per_token_squared: float
    longest_prompt_tokens: int
    a_interval: Interval | None = None
    b_interval: Interval | None = None
    c_interval: Interval | None = None

    def prefill_ms(self, input_tokens: Tokens, cached_tokens: Tokens | float = 0) -> Tokens:
        """The cost of the tokens after a cached prefix, which they still attend to."""
        linear = self.b_ms_per_token * (input_tokens - cached_tokens)
        return linear + self.c_ms_per_token_squared * (input_tokens**2 - cached_tokens**2)

    def ttft_ms(self, input_tokens: Tokens, cached_tokens: Tokens | float = 0) -> Tokens:
        return self.a_ms + self.prefill_ms(input_tokens, cached_tokens)

    def scaled(self, factor: float) -> "PrefillFit":
        return PrefillFit(
            a_ms=factor * self.a_ms,
            b_ms_per_token=factor * self.b_ms_per_token,
            c_ms_per_token_squared=factor * self.c_ms_per_token_squared,
            longest_prompt_tokens=self.longest_prompt_tokens,
        )


class Profile(Struct, kw_only=True):
    """Unknown is None. `docs/records.md` defines each field."""

    version: int = PROFILE_VERSION
    server: str
    model: str | None
    context_tokens: int | None
    round_trip_ms: float | None
    handshake_ms: float | None
    floor_ms: float | None
    prefill_tokens_per_s: float | None
    prefill_tokens_per_s_interval: Interval | None
    prefill_fit: PrefillFit | None
    prefix_cache: bool | None
    shares_prefix_in_flight: bool | None
    parallel_prefills: int | None
    slots: int | None
    head_of_line_share: float | None
    itl_ms: float | None
    itl_ms_by_batch: dict[int, float]
    itl_ms_per_context_token: float | None = None
    stalls_streams: bool | None = None
    template_tokens: int | None = None
    outside_engine_ms: float | None = None
