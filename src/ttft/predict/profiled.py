"""What one step costs on a server that the doctor has measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ttft.predict.physics import Rig
from ttft.record.profile import Profile
from ttft.schedule.cost import CostModel, Span

_SHORTEST_PROBE_TOKENS = 24
_MAX_BENT_ANSWERS = 1024
_LEAST_TOKEN_MS = 1e-6  # The scheduler divides by it.
_DECODE_OVER_PREFILL = 10  # For a token, where no answer was measured.


@dataclass(frozen=True, slots=True)
class Profiled:
    profile: Profile
    cost: CostModel
    answer_ms: float  # What each further answer adds to a step.
    outside_ms: float  # A request's way to the engine and back.
    prompt_ms: float  # The rest of the floor, which is the engine's own time.
    # What a step of n answers takes beyond that line. Kernels change with the batch's size.
    bends_ms: tuple[float, ...]

    @classmethod
    def of(cls, profile: Profile) -> "Profiled":
        fit = profile.prefill_fit
        assert fit
        token_ms = max(fit.b_ms_per_token, _LEAST_TOKEN_MS)
        by_batch = dict(profile.itl_ms_by_batch)
        by_batch[1] = itl_ms = profile.itl_ms or by_batch.get(1) or _DECODE_OVER_PREFILL * token_ms
        answer_ms = min(token_ms, itl_ms / 2)
        if len(by_batch) > 1:  # A line through the lone answer, which is the best measured.
            more, slower_ms = (np.array(list(by_batch.items())) - (1, itl_ms)).T
            answer_ms = float(np.clip(more @ slower_ms / (more @ more), 0, itl_ms))
        step_ms = itl_ms - answer_ms
        pair_ms = 2 * fit.c_ms_per_token_squared
        cost = CostModel(step_ms, token_ms, pair_ms, profile.itl_ms_per_context_token or pair_ms)
        outside_ms = rest_ms = max(fit.a_ms - step_ms, 0.0)
        if profile.outside_engine_ms is not None:
            outside_ms = min(profile.outside_engine_ms, rest_ms)
        sizes, steps_ms = np.array(sorted(by_batch.items())).T
        counts = np.arange(min(sizes[-1], _MAX_BENT_ANSWERS) + 1)
        curve_ms = np.interp(counts, sizes, np.maximum.accumulate(steps_ms))
        bends_ms = tuple((curve_ms - step_ms - answer_ms * counts).tolist())
        return cls(profile, cost, answer_ms, outside_ms, rest_ms - outside_ms, bends_ms)

    def for_model(self, measured: Rig, wanted: Rig) -> "Profiled":
        """The same machine with another model: each cost grows as the work behind it does."""
        before, after, cost = measured.shape, wanted.shape, self.cost
        compute = after.active_params / before.active_params
        pairs = after.pair_flops * after.layers / (before.pair_flops * before.layers)
        reading = wanted.weight_bytes * after.active_params / after.params
        reading /= measured.weight_bytes * before.active_params / before.params
        scaled = CostModel(
            step_ms=cost.step_ms * reading,
            token_ms=cost.token_ms * compute,
            prefill_pair_ms=cost.prefill_pair_ms * pairs,
            decode_pair_ms=cost.decode_pair_ms * pairs,
        )
        return replace(
            self,
            cost=scaled,
            answer_ms=self.answer_ms * compute,
            prompt_ms=self.prompt_ms * compute,
            bends_ms=tuple(ms * compute for ms in self.bends_ms),
        )

    def terms_ms(self, spans: Sequence[Span]) -> dict[str, float]:
        cost, compute_ms, attention_ms = self.cost, 0.0, 0.0
        for start, count in spans:
            compute_ms += self.answer_ms if count == 1 else count * cost.token_ms
            pair_ms = cost.decode_pair_ms if count == 1 else cost.prefill_pair_ms
            attention_ms += count * (start + count / 2) * pair_ms
        if spans and all(count == 1 for _, count in spans):
            compute_ms += self.bends_ms[min(len(spans), len(self.bends_ms) - 1)]
        return {"compute": compute_ms, "attention": attention_ms, "each step": cost.step_ms}

    def step_ms(self, spans: Sequence[Span]) -> float:
        return sum(self.terms_ms(spans).values())

    def floor_ms(self, prompt_tokens: int) -> float:
        """Prompts that end in one step share it. Fewer tokens than any probe's pay only a part."""
        return self.prompt_ms * min(prompt_tokens / _SHORTEST_PROBE_TOKENS, 1)
