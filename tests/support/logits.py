"""The real scheduler over the real kernels, a step at a time, with the logits in view."""

from ttft.engine.runner import Runner
from ttft.schedule.cost import CostModel
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Request
from ttft.schedule.scheduler import Limits, Scheduler


class Stepper:
    def __init__(self, model, cells=1024, step_tokens=512):
        self.runner = Runner(model, cells, 8, 2)
        memory = KvMemory(cells, 8, model.can_cut)
        self.scheduler = Scheduler(memory, CostModel(0, 1), Limits(4, step_tokens, 1, 512))
        self.history = {}  # Each request's logits, one array a token.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.runner.close()

    def add(self, tokens, max_tokens=1):
        self.scheduler.add(request := Request(list(tokens), max_tokens, 0.0))
        self.history[request] = []
        return request

    def step(self):
        plan = self.scheduler.plan(0.0)
        outputs = self.runner.run(plan)
        self.scheduler.commit(
            plan, {request: int(out.logits.argmax()) for request, out in outputs.items()}
        )
        for request, output in outputs.items():
            self.history[request].append(output.logits.copy())
            if request.output_tokens == request.max_tokens:
                self.scheduler.remove(request)

    def finish(self):
        while self.scheduler.requests:
            self.step()

    def logits(self, tokens):
        request = self.add(tokens)
        self.finish()
        return self.history[request][0]
