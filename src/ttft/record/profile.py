"""The profile: what one examination says of an endpoint, whatever the workload."""

from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ttft.errors import InputError
from ttft.record.file import open_text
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


# SHIM
def read_profile(path: Path) -> Profile:
    """From a doctor's folder, its profile.json, or its --json output. It must hold a fit."""
    path = path / "profile.json" if path.is_dir() else path
    try:
        with open_text(path) as file:
            fields = msgspec.json.decode(file.read(1 << 24), type=dict)
        fields = fields.get("profile", fields)
        if isinstance(fields, dict) and fields.get("version", 0) > PROFILE_VERSION:
            raise InputError(f"{path} is of a newer format than this ttft reads. Upgrade ttft.")
        profile = msgspec.convert(fields, Profile, str_keys=True)
    except (ValueError, TypeError, RecursionError, OSError, EOFError) as error:
        raise InputError(f"{path} is not a doctor's profile ({error}).") from None
    if profile.prefill_fit is None:
        raise InputError(f"{path} has no prefill fit. Run `ttft doctor` with a larger --budget.")
    return profile
