"""Print how far a decode worker's logits are from cold ones: python -m ... ADDRESS GGUF KERNELS"""

import json
import sys
from pathlib import Path

import numpy as np

from tests.support.logits import Stepper
from ttft.cluster.connection import connected
from ttft.engine.backends import backend_of
from ttft.engine.chat.requests import CompletionRequest
from ttft.engine.generation import Order
from ttft.engine.recipe import Recipe
from ttft.engine.settings import EngineSettings, Kernels


def through_both_pools(gguf, kernels, prompt):
    import ray

    from ttft.cluster.engine_actor import EngineActor, Layout, Parcel

    @ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
    class Watched(EngineActor):
        async def watch(self):
            sample = self._engine._sample

            def watched(request, logits):
                self.seen = logits.copy()
                return sample(request, logits)

            self._engine._sample = watched

        async def logits(self):
            return self.seen

    def last_report(actor, answered):
        while True:
            for report in ray.get(actor.poll.remote()).reports:
                answered += report.tokens
                if not isinstance(report.event, str):
                    return report.event

    settings = EngineSettings(threads=1, context_tokens=512)
    setup = Recipe(str(gguf), None, None, kernels, settings, {}), Layout.of(gguf, kernels), 1
    prefill, decode = actors = Watched.remote(), Watched.remote()
    ray.get([actor.start.remote(*setup) for actor in actors])
    ray.get(decode.watch.remote())
    order, answered = Order(CompletionRequest(prompt="", temperature=0), prompt, 2, 0, False), []
    prefill.begin.remote(0, order, [], True, None)
    parcel = last_report(prefill, answered)
    assert isinstance(parcel, Parcel)
    decode.begin.remote(0, order, answered, False, parcel)
    return answered, last_report(decode, []).cached_tokens, ray.get(decode.logits.remote())


def main(address, gguf, name):
    model = backend_of(kernels := Kernels(name)).load_model(Path(gguf))
    prompt = model.tokenize("The tide comes in twice a day, and the boats wait for it. " * 4)
    with connected(address, 2):
        answered, cached_tokens, logits = through_both_pools(Path(gguf), kernels, prompt)
    with Stepper(model) as stepper:
        cold = stepper.logits(prompt + answered)
    distance = float(np.std(logits - cold) / np.std(cold))
    print(json.dumps({"distance": distance, "computed_again": len(prompt) - cached_tokens}))


if __name__ == "__main__":
    main(*sys.argv[1:])
