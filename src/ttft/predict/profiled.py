"""What one step costs on a server that the doctor has measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ttft.predict.physics import Rig
from ttft.record.profile import Profile
from ttft.schedule.cost import CostModel, Span


@dataclass(frozen=True, slots=True)
class Profiled:
    profile: Profile
    cost: CostModel
    answer_ms: float  # What each further answer adds to a step.
    outside_ms: float  # A request's way to the engine and back.
    prompt_ms: float  # The rest of the floor, which each prompt takes of the engine's own time.

    @classmethod
    def of(cls, profile: Profile) -> "Profiled":
        fit = profile.prefill_fit
        assert fit
        token_ms, by_batch = max(fit.b_ms_per_token, 1e-6), dict(profile.itl_ms_by_batch)
        by_batch[1] = itl_ms = profile.itl_ms or by_batch.get(1) or 10 * token_ms
        answer_ms = min(token_ms, itl_ms / 2)
        if len(by_batch) > 1:  # A line through the lone answer, which is the best measured.
            more, slower_ms = (np.array(list(by_batch.items())) - (1, itl_ms)).T
            answer_ms = float(np.clip(more @ slower_ms / (more @ more), 0, itl_ms))
        step_ms, pair_ms = itl_ms - answer_ms, 2 * fit.c_ms_per_token_squared
        cost = CostModel(step_ms, token_ms, pair_ms, profile.itl_ms_per_context_token or pair_ms)
        outside_ms = rest_ms = max(fit.a_ms - step_ms, 0.0)
        if profile.outside_engine_ms is not None:
            outside_ms = min(profile.outside_engine_ms, rest_ms)
        return cls(profile, cost, answer_ms, outside_ms, rest_ms - outside_ms)

    def for_model(self, measured: Rig, wanted: Rig) -> "Profiled":
        """The same machine with another model: each cost grows as the work behind it does."""
        before, after, cost = measured.shape, wanted.shape, self.cost
        compute = after.active_params / before.active_params
        pairs = after.pair_flops * after.layers / (before.pair_flops * before.layers)
        reading = wanted.weight_bytes * after.active_params / after.params
        reading /= measured.weight_bytes * before.active_params / before.params
        scaled = CostModel(
            *(cost.step_ms * reading, cost.token_ms * compute),
            *(cost.prefill_pair_ms * pairs, cost.decode_pair_ms * pairs),
        )
        answer_ms, prompt_ms = self.answer_ms * compute, self.prompt_ms * compute
        return replace(self, cost=scaled, answer_ms=answer_ms, prompt_ms=prompt_ms)

    def terms_ms(self, spans: Sequence[Span]) -> dict[str, float]:
        cost, compute_ms, attention_ms = self.cost, 0.0, 0.0
        for start, count in spans:
            compute_ms += self.answer_ms if count == 1 else count * cost.token_ms
            pair_ms = cost.decode_pair_ms if count == 1 else cost.prefill_pair_ms
            attention_ms += count * (start + count / 2) * pair_ms
        return {"compute": compute_ms, "attention": attention_ms, "each step": cost.step_ms}

    def step_ms(self, spans: Sequence[Span]) -> float:
        return sum(self.terms_ms(spans).values())
