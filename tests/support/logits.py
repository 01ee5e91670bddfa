"""The real scheduler over the real kernels, a step at a time, with the logits in view."""

import numpy as np

from ttft.engine.settings import KvType
from ttft.schedule.cost import CostModel
from ttft.schedule.limits import StepLimits
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Request
from ttft.schedule.scheduler import Scheduler
from ttft.schedule.shelf import Shelf


class Stepper:
    def __init__(self, model, cells=1024, step_tokens=512, shelf_mb=0):
        self.shelf = Shelf(shelf_mb << 20, model.can_cut)
        self.runner = model.new_runner(cells, slots=8, threads=2, kv_type=KvType.F16)
        self.runner.on_saved = self.shelf.put
        self.memory = KvMemory(cells, 8, self.shelf)
        self.scheduler = Scheduler(self.memory, CostModel(0, 1), StepLimits(4, step_tokens, 1, 512))
        self.history = {}  # Each request's logits, one array a token.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.runner.close()

    def add(self, tokens, max_tokens=1, **fields):
        self.scheduler.add(request := Request(list(tokens), max_tokens, 0.0, **fields))
        self.history[request] = []
        return request

    def step(self):
        plan = self.scheduler.plan(0.0)
        self.runner.move(plan.moves)
        self.shelf.trim()
        outputs = self.runner.compute(plan.chunks)
        self.scheduler.commit(
            plan.chunks, {request: int(logits.argmax()) for request, logits in outputs.items()}
        )
        for request, logits in outputs.items():
            self.history[request].append(logits.copy())
            if request.output_tokens == request.max_tokens:
                self.scheduler.remove(request)

    def finish(self):
        while self.scheduler.requests:
            self.step()

    def logits(self, tokens):
        request = self.add(tokens)
        self.finish()
        return self.history[request][0]


def logits_along(model, tokens, stride):
    """Of every so many tokens, with their places."""
    runner, rows = model.new_runner(len(tokens), slots=1, threads=2, kv_type=KvType.F16), []
    request, starts = Request([], 0, 0.0), np.arange(0, len(tokens) - stride + 1, stride)
    for start in starts.tolist():
        chunk = Chunk(request, 0, start, tokens[start : start + stride], True)
        rows.append(runner.compute([chunk])[request].copy())
    runner.close()
    return starts + stride - 1, np.array(rows)
