"""Splitting one prompt's tokens into cached, recomputed and new."""

import math

from ttft.diagnose.thresholds import TEMPLATE_TOKENS
from ttft.diagnose.traffic.prompt_tokens import ROUGH_SHARE
from ttft.diagnose.turns.booked import Booked
from ttft.diagnose.turns.pace import Pace
from ttft.diagnose.turns.requests import ListedRequest

EDIT_BYTES = 400  # A piece of a fingerprint. So little of a history that differs was only edited.
_BLOCK_TOKENS = (128, 256)  # Caches that serve whole blocks of more than a template's tokens.
_PLAIN_SHARE = 0.5  # Of the time that the whole prompt would take, between a hit and a miss.


def split_tokens(request: ListedRequest, booked: Booked | None, pace: Pace) -> None:
    if not request.is_answered:
        _scale_estimate(request)
    turn, tokens = request.turn, request.tokens
    if not math.isfinite(tokens):
        return
    turn.input_tokens = int(tokens)
    turn.is_estimate = math.isnan(request.counted_tokens + request.reported_cached)
    old_tokens, error_tokens = _sent_before(request)
    cached = _cached(request, booked, pace, old_tokens)
    if cached is not None:
        turn.cached_tokens = round(min(cached, tokens))
    if math.isnan(old_tokens):
        if booked and booked.missed and turn.cached_tokens is not None:  # By the hits around it.
            turn.recomputed_tokens, turn.is_estimate = round(booked.missed), True
            turn.new_tokens = turn.input_tokens - turn.cached_tokens - turn.recomputed_tokens
        return
    if turn.cached_tokens is None:
        # A failed turn that shares little with its last, as for another model, was never read.
        if request.is_answered or not request.previous or old_tokens > request.previous.tokens / 2:
            turn.new_tokens = round(tokens - old_tokens)
        return
    again = max(round(old_tokens) - turn.cached_tokens, 0)
    if not request.stranded_share and _is_noise(again, turn.cached_tokens, error_tokens, booked):
        again = 0
    turn.recomputed_tokens = again
    turn.new_tokens = turn.input_tokens - turn.cached_tokens - again


def _scale_estimate(request: ListedRequest) -> None:
    """The server counts no prompt that fails, but its count of the last turn gives the scale."""
    previous = request.previous
    if previous and math.isnan(request.counted_tokens) and previous.counted_tokens > 0:
        request.tokens = round(previous.tokens * request.prompt_bytes / previous.prompt_bytes)


def _sent_before(request: ListedRequest) -> tuple[float, float]:
    """The prompt's tokens that are not new, and how far wrong that may be. NaN if unknown."""
    tokens, previous = request.tokens, request.previous
    if math.isnan(request.shared_share):
        return min(request.planned_cached, tokens), ROUGH_SHARE * request.planned_cached
    if request.repeats:
        return tokens, 0
    by_share = tokens * request.old_bytes / request.prompt_bytes
    # An estimate of one prompt can't be taken from the server's count of another.
    if not previous or math.isnan(previous.counted_tokens) != math.isnan(request.counted_tokens):
        return by_share, ROUGH_SHARE * by_share
    if request.extends:
        return min(previous.tokens, tokens), 0
    old_bytes = request.old_bytes
    gone_bytes, new_bytes = previous.prompt_bytes - old_bytes, request.prompt_bytes - old_bytes
    token_bytes = request.prompt_bytes / max(tokens, 1)
    if gone_bytes <= EDIT_BYTES and previous.tokens < tokens:
        return previous.tokens, EDIT_BYTES / token_bytes
    # Bytes are turned into tokens only for the smaller of the two differences.
    if 0 < gone_bytes < new_bytes:
        by_share = min(previous.tokens * old_bytes / previous.prompt_bytes, tokens)
    return by_share, (EDIT_BYTES + ROUGH_SHARE * min(abs(gone_bytes), new_bytes)) / token_bytes


def _cached(
    request: ListedRequest, booked: Booked | None, pace: Pace, old_tokens: float
) -> float | None:
    """As reported, or as the clock shows. None if neither tells."""
    if not math.isnan(request.reported_cached) and not (booked and booked.is_judged):
        return request.reported_cached
    if booked is None or math.isnan(old_tokens):
        return None
    due = request.tokens * request.shared_share if request.stranded_share else old_tokens
    if booked.is_known and (booked.missed or booked.was_cut):
        return booked.cached
    if booked.load_ms:
        return 0
    if booked.is_known or due <= TEMPLATE_TOKENS + ROUGH_SHARE * request.tokens:
        return due
    miss_ms = pace.new_token_ms * request.tokens
    hit_ms = pace.new_token_ms * (request.tokens - due)
    if math.isinf(miss_ms):
        return None
    between_ms = hit_ms + _PLAIN_SHARE * (miss_ms - hit_ms)
    if request.prefill_ms > between_ms:  # Any other wait may be a floor, or a queue.
        return 0
    return due if min(booked.server_ms, request.prefill_ms) <= between_ms else None


def _is_noise(again: int, cached: int, error_tokens: float, booked: Booked | None) -> bool:
    """A template's last tokens, a cache's unfilled block, or the error of an estimate."""
    blocks = (*_BLOCK_TOKENS, booked.rules.step_tokens if booked else 1)
    block_tokens = max((size for size in blocks if cached and cached % size == 0), default=0)
    return again <= TEMPLATE_TOKENS + block_tokens + error_tokens
