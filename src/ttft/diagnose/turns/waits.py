"""Why a request waited, other than for tokens that were computed again."""

import math
from collections.abc import Iterator

from ttft.diagnose.causes import head_of_line, long_prompt, queueing, slow_prefill, unexplained
from ttft.diagnose.causes.request_feature import in_words
from ttft.diagnose.finding import Claim
from ttft.diagnose.thresholds import CACHEABLE_TOKENS, MIN_GAIN_MS, SLOW_TOKENS_PER_S
from ttft.diagnose.turns.booked import Booked
from ttft.diagnose.turns.pace import Pace
from ttft.diagnose.turns.reason import Reason, described
from ttft.diagnose.turns.recomputed import why_loaded
from ttft.diagnose.turns.requests import ListedRequest
from ttft.diagnose.turns.turn import ExplainedTurn, RequestKind
from ttft.record.record import WARMING
from ttft.units import counted, duration

# A request is due the prefill of what is new. That needs a word only once it takes this long.
LONG_WAIT_MS = 2000
_USUAL_FACTOR = 2.0  # A prefill slows as the context grows, and any timing is noisy.
_FLOOR_SHARE = 0.25
_COLD_SHARE = 0.9  # The rest is a template's own opening.
_LONGER_FACTOR = 4  # A prompt this much longer holds up the line.
_LATE_MS = 50  # An answer's end may reach the client this long after its slot is free.
_QUEUES = (queueing.CAUSE.name, head_of_line.CAUSE.name)
# The other causes of traffic are those of tokens and queues, which have words of their own.
_WORDS = {
    "client": "waited {} in the client that measured it",
    "cold-start": "the server was cold, which took {}",
    "network": "spent {} on the network",
    "connection": "opened a new connection, which took {}",
    "gateway": "spent {} in the gateway",
    "server-overhead": "spent {} in the server, outside its queue and prefill",
    "buffering": "its first token was held back for {}",
    "reasoning": "thought for {} before answering",
    "orchestration": "waited {} for the application's other work",
    "retrieval": "waited {} for retrieval",
    "contention": "{} slower, in a spell when something else had the server",
}


def timed_reasons(request: ListedRequest, booked: Booked) -> Iterator[Reason]:
    """What was measured or reported, and what the findings' own rules charge to this request."""
    if booked.load_ms:
        loaded = why_loaded(booked)
        yield Reason(loaded.cause, loaded.why, booked.load_ms, loaded.where)
    for cause, claim, cost_ms in booked.claims:
        is_load = cause in ("cold-start", "model-reload")
        if not (is_load and booked.load_ms) and (why := _words(cause, claim, cost_ms, request)):
            yield Reason(cause, why, cost_ms, claim.where)
        elif cause == "model-reload" and not booked.load_ms:
            loaded = why_loaded(booked)
            yield Reason(loaded.cause, loaded.why, cost_ms, loaded.where)


def _words(cause: str, claim: Claim, cost_ms: float, request: ListedRequest) -> str | None:
    cost = duration(cost_ms)
    if cause == "retries":
        if not request.retries:
            return f"the gateway tried again, which took {cost}"
        failure = f" ({request.retried_after})" if request.retried_after else ""
        times = "once" if request.retries == 1 else f"{request.retries:,.0f} times"
        return f"failed {times}{failure} and was sent again, which took {cost}"
    if cause == "request-feature":
        return f"{in_words((claim.why or '').split(','))} cost {cost}"
    if cause == "no-prefix-cache" and claim.why == "uncached":
        return f"it was not cached, which cost {cost}"
    return _WORDS[cause].format(cost) if cause in _WORDS else None


def computed_tokens(request: ListedRequest) -> float:
    return request.tokens - (request.turn.cached_tokens or 0)


def queue_reason(
    request: ListedRequest, booked: Booked, pace: Pace, ahead: list[ListedRequest]
) -> Reason | None:
    """`ahead` holds the others that were at its server while it waited."""
    claimed = [each for each in booked.claims if each[0] in _QUEUES]
    if in_front := [cost_ms for _, claim, cost_ms in claimed if claim.why == "rate-limit"]:
        why = f"held for {duration(in_front[0])} by a rate limit in front of the server"
        return Reason(queueing.CAUSE.name, why, in_front[0])
    if warming := [cost_ms for _, claim, cost_ms in claimed if claim.why == WARMING]:
        why = f"waited {duration(warming[0])} for warming to end"
        return Reason(queueing.CAUSE.name, why, warming[0])
    work_ms = request.prefill_ms
    if math.isnan(work_ms):
        work_ms = pace.most_ms(computed_tokens(request))
    blocker, freed_at = _blocker(request, ahead, min(work_ms, booked.server_ms))
    if claimed:
        cause = max(claimed, key=lambda each: each[2])[0]
        cost_ms = sum(each[2] for each in claimed)
    elif blocker and not booked.is_shared and math.isnan(request.queue_ms):
        # With too few requests for a fit: it took far longer than its own work, and that work
        # began just as another let go.
        cost_ms = min(booked.server_ms - work_ms, 1000 * (freed_at - request.due_at))
        rest_ms, wait_ms = booked.server_ms - cost_ms, request.turn.wait_ms or 0.0
        is_own_work_told = not math.isnan(request.prefill_ms)
        if (
            not (is_own_work_told or cost_ms > max(work_ms, wait_ms / 2))
            or rest_ms > _USUAL_FACTOR * work_ms + _LATE_MS
        ):
            return None
        is_long = computed_tokens(blocker) > _LONGER_FACTOR * computed_tokens(request)
        is_prefill = blocker.first_at - request.due_at > (freed_at - request.due_at) / 2
        cause = head_of_line.CAUSE.name if is_long and is_prefill else queueing.CAUSE.name
    else:
        return None
    if blocker and cost_ms >= MIN_GAIN_MS:
        why = f"waited {duration(cost_ms)} for {described(blocker, request)}"
        return Reason(cause, why, cost_ms, waited_for=blocker.turn.id)
    is_told = request.queue_ms >= MIN_GAIN_MS or request.admission_ms >= MIN_GAIN_MS
    if claimed and (is_told or math.isnan(request.due_at)):
        return Reason(cause, f"waited {duration(cost_ms)} in a queue", cost_ms)
    return None


def _blocker(
    request: ListedRequest, ahead: list[ListedRequest], work_ms: float
) -> tuple[ListedRequest | None, float]:
    """The one that had the server for most of the wait, and when the last of them let go."""
    own_start_at = request.first_at - work_ms / 1000
    latest_at = request.first_at + _LATE_MS / 1000

    def let_go_at(other: ListedRequest) -> float:
        """A slot is free when an answer ends, and the compute when a prefill does."""
        has_ended = other.ended_at <= latest_at
        is_nearer = abs(other.ended_at - own_start_at) <= abs(other.first_at - own_start_at)
        if has_ended and (is_nearer or not other.is_answered):
            return other.ended_at
        return other.first_at

    released = [(let_go_at(other), other) for other in ahead]
    released = [each for each in released if request.due_at < each[0] <= latest_at]
    released.sort(key=lambda each: each[0])
    blocker, longest_s, since = None, 0.0, request.due_at
    for at, other in released:
        if (held_s := at - max(since, other.due_at)) > longest_s:
            blocker, longest_s = other, held_s
        since = at
    return blocker, since


def rest_reason(
    request: ListedRequest, booked: Booked, pace: Pace, left_ms: float, target_ms: float
) -> Reason | None:
    """For `left_ms`, the part of the wait that nothing else explains. None if that is as due."""
    turn = request.turn
    new_tokens = computed_tokens(request) if turn.new_tokens is None else turn.new_tokens
    if booked.opening_ms > left_ms / 2:
        return _first_turn(turn, new_tokens, left_ms, target_ms)
    is_reported = request.prefill_ms >= left_ms / _USUAL_FACTOR
    most_ms = _USUAL_FACTOR * pace.most_ms(new_tokens)
    # Without the server's word, only a far quicker request shows that the time went to tokens.
    shows_tokens = booked.is_priced or pace.floor_ms < _FLOOR_SHARE * left_ms
    excess_ms = 0.0
    if not is_reported or turn.recomputed_tokens is None:
        excess_ms = left_ms - most_ms
    is_by_tokens = new_tokens >= CACHEABLE_TOKENS and left_ms <= pace.most_ms(new_tokens) < math.inf
    if not (is_reported or (shows_tokens and is_by_tokens)):
        booked_ms = sum(ms for cause, _, ms in booked.claims if cause == unexplained.CAUSE.name)
        excess_ms = max(excess_ms, booked_ms, left_ms - _USUAL_FACTOR * request.prefill_ms)
    if excess_ms > max(target_ms, left_ms / 2):
        return _unexplained(request, booked, left_ms)
    if left_ms < max(LONG_WAIT_MS, target_ms):
        is_first = turn.turn == 1 and turn.kind is RequestKind.TURN
        is_cold = is_first and new_tokens > _COLD_SHARE * request.tokens
        return _first_turn(turn, new_tokens, left_ms, target_ms) if is_cold else None
    if not (is_reported or (shows_tokens and left_ms <= most_ms)):
        return _unexplained(request, booked, left_ms)
    if math.isnan(new_tokens):
        return Reason(slow_prefill.CAUSE.name, f"its prefill took {duration(left_ms)}", left_ms)
    per_s = 1000 * new_tokens / left_ms
    what = counted(round(new_tokens), "token" if turn.new_tokens is None else "new token")
    if new_tokens < CACHEABLE_TOKENS and per_s < SLOW_TOKENS_PER_S:
        why = f"a slow prefill: {what}, at {per_s:,.0f} a second"
        return Reason(slow_prefill.CAUSE.name, why, left_ms)
    why = f"a long prompt: {what}, at {per_s:,.0f} a second"
    return Reason(long_prompt.CAUSE.name, why, left_ms)


def _first_turn(turn: ExplainedTurn, new_tokens: float, left_ms: float, target_ms: float) -> Reason:
    cause = long_prompt.CAUSE.name if left_ms >= max(LONG_WAIT_MS, target_ms) else None
    what = "a new task" if turn.kind is RequestKind.SIDE else "a first turn"
    why = f"{what}, with nothing cached yet: {counted(round(new_tokens), 'token')} to read"
    return Reason(cause, why, left_ms)


def _unexplained(request: ListedRequest, booked: Booked, left_ms: float) -> Reason:
    turn, why = request.turn, f"{duration(left_ms)} that the records can't explain"
    if booked.changed_options:
        why += f"; {booked.changed_options} changed, which may have reloaded the model"
    elif booked.other_model:
        why += f"; it came after a call to {booked.other_model}, which may have unloaded its model"
    elif turn.turn and turn.recomputed_tokens is None:
        why += "; the server does not say what it had cached"
    elif (turn.new_tokens or 0) >= CACHEABLE_TOKENS and math.isnan(request.prefill_ms):
        whose = "this first turn's" if turn.turn == 1 else "its"
        why += f"; {whose} {turn.new_tokens:,} new tokens are a suspect"
    return Reason(unexplained.CAUSE.name, why, left_ms)
