"""The part of the prompt that no cache can serve is long."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ttft.diagnose.causes import cpu_offload
from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.fit import is_beyond
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.replay import Fault
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.books import Traffic
from ttft.record.stats import Floats
from ttft.servers.remedy import Advice, Remedy
from ttft.units import duration

# A shorter prompt and a faster server would cure the same milliseconds, so only one is priced.
CONTEST = "prefill"
_MANY_REQUESTS = 8
_WEIGHT = 2  # The prompt is the cheaper to change, so half the gain will do.
_NOTABLY_SLOWER = 1.2
_LEAST_BUDGET_TOKENS = 256  # Few applications could make do with less.
FOLD_HISTORY = (
    "Drop or summarise old turns many at a time, so that the start of the prompt stays the same "
    "for many turns. `ttft.PromptBudget` does that."
)
_GIVE_IT_LESS = Advice(
    "An agent writes these prompts, so give it less to read: fewer tools and MCP servers, fewer "
    "files at a time, and a limit on the output of its tools."
)
_LINT_FIRST = Advice(
    "Your requests differ early on. First run `ttft lint` on their file: it finds text that "
    "repeats behind something that changes, such as a clock, and that need not be cut."
)
_A_QUARTER = "The gain assumes that a quarter is kept."
_FAULTS = {
    Why.REPEATS: Fault("A passage is repeated within a prompt", "Send each passage once.", 0.15),
    Why.LOGS: Fault(
        "Raw logs fill the prompt", f"Send only the lines that matter. {_A_QUARTER}", 0.1
    ),
    Why.JSON_DUMP: Fault(
        "A JSON dump fills the prompt", f"Send only the fields and rows needed. {_A_QUARTER}", 0.1
    ),
    Why.LONG_HISTORY: Fault("History takes the prompt over the budget", FOLD_HISTORY, 0.05),
    Why.MUCH_EVIDENCE: Fault(
        "Evidence takes the prompt over the budget", "Send only the best passages.", 0.05
    ),
    Why.MANY_TOOLS: Fault(
        "Tool schemas take the prompt over the budget", "Send only the relevant tools.", 0.05
    ),
    Why.LONG_INSTRUCTIONS: Fault(
        "Instructions take the prompt over the budget", "Shorten them.", 0.05
    ),
}


def _cut(before_tokens: int, after_tokens: int) -> list[Remedy]:
    text = (
        f"Cut the part of the prompt that changes from {before_tokens:,} tokens to "
        f"{after_tokens:,}: fewer passages, a summary for old turns. Put whatever repeats first."
    )
    return [Advice(text)]


def _in_probes(price: Price) -> Iterator[Claim]:
    reference = price.seen.reference
    own_tokens, shared_tokens = reference.unshared_tokens, reference.shared_tokens
    own_ms = price.prefill_saving(reference.input_tokens, shared_tokens).ms
    text = f"The {own_tokens:,} tokens that no cache can serve take {duration(own_ms)} to read."
    fit = price.seen.fit
    if own_ms > _NOTABLY_SLOWER * fit.prefill_ms(own_tokens) and fit.c_ms_per_token_squared:
        text += (
            f" They follow {shared_tokens:,} shared ones, and a token costs more the later it "
            "comes in a prompt."
        )
    if not price.is_measured and is_beyond(fit, reference.input_tokens):
        text += f" That is extrapolated from prompts of up to {fit.longest_prompt_tokens:,}."
    gain = price.prefill_saving(reference.input_tokens, shared_tokens + own_tokens // 2)
    remedies = _cut(own_tokens, own_tokens // 2)
    if price.own and own_tokens > shared_tokens:
        remedies.insert(0, _LINT_FIRST)
    claim = gain.claim(text, remedies)
    claim.unless = [cpu_offload.CAUSE.name]  # No prompt is quick until that is mended.
    yield claim


def _budget_tokens(at: AtServer, target_ms: float) -> int:
    """What prefills in half the target, to two digits."""
    token_ms = at.prompts.usual_token_ms
    fitting_tokens = int(float(f"{target_ms / 2 / token_ms:.2g}")) if token_ms > 0 else 0
    return max(fitting_tokens, _LEAST_BUDGET_TOKENS)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    def excess_ms(at: AtServer) -> Floats | float:
        over_tokens = np.maximum(at.prompts.new - _budget_tokens(at, traffic.target_ms), 0)
        return at.prompts.token_ms * over_tokens if at.prompts.is_priced else 0.0

    if traffic.hides_decoding or not (met := traffic.affected_by(traffic.gathered(excess_ms))):
        return
    is_first_turn = len(met.rows) > 1 and met.median("turn") == 1
    if len(met.table) == 1 and (is_first_turn or len(met.rows) >= _MANY_REQUESTS):
        return  # Some request has to be the first to send a long opening.
    before_tokens = round(met.median_of(traffic.gathered(lambda at: at.prompts.new)))
    after_tokens = _budget_tokens(traffic.busiest, traffic.target_ms)
    text = (
        f"{met.who} bring more new text than the server can read in half the target: typically "
        f"{before_tokens:,} tokens. Those beyond the first {after_tokens:,} take {met.usual}."
    )
    remedies, weight = _cut(before_tokens, after_tokens), _WEIGHT
    if traffic.client or traffic.table.has_feature("tools").mean() > 0.5:
        # An agent's user does not write the prompt, so it is no cheaper to change than the server.
        switches = traffic.client.shorter_prompt_remedies if traffic.client else []
        remedies, weight = [*switches, _GIVE_IT_LESS], 1
    yield replace(met.claim(text, remedies), contest=CONTEST, weight=weight)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if outlier := fleet.outlier_in(Differs.PROMPTS):
        spread = Advice("Spread the long prompts over the replicas, or shorten them.")
        yield outlier.claim(f"Its prompts have {outlier.own.prompt_tokens:,.0f} tokens.", [spread])
    tokens, prefill_ms = fleet.usual.uncached_tokens, fleet.usual.prefill_ms or 0.0
    if fleet.shows_long_prompts:
        bound = "" if fleet.usual.tells_prefill else "at most "
        text = f"Prefill takes {bound}{duration(prefill_ms)} for {tokens:,} uncached tokens."
        yield Claim(text, _cut(tokens, tokens // 2), gain_ms=fleet.usual_share * prefill_ms / 2)


CAUSE = Cause(
    "long-prompt",
    _in_probes,
    _in_traffic,
    _in_metrics,
    lambda replay: replay.claims(_FAULTS),
    summary="Prompts bring a lot of text that no cache can serve",
)
