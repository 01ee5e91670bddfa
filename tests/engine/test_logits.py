"""However a prompt's state was come by, the next token's logits are those of a plain cold run."""

import random

import numpy as np
import pytest

from tests.support.logits import Stepper
from tests.support.tiny_models import UNCUTTABLE, write_uncuttable_gguf
from ttft.engine.backends import backend_of
from ttft.engine.backends.openvino.model import has_bfloat16
from ttft.engine.disk import Disk
from ttft.engine.settings import Kernels
from ttft.schedule.shelf import Shelf

# The root mean square of the difference, over the logits' own spread. The kernels round
# differently for each shape of batch, and 8-bit activations magnify that.
TOLERANCES = {"demo": 0.1, "tiny": 0.01, **dict.fromkeys(UNCUTTABLE, 0.01)}
PREFIX = 100
SUBJECTS = [
    *((kind, Kernels.LLAMA) for kind in TOLERANCES),
    ("tiny", Kernels.OPENVINO),
    ("demo", Kernels.OPENVINO),
    *([("demo", Kernels.OPENVINO_BF16)] if has_bfloat16() else []),
]


@pytest.fixture(scope="module", params=SUBJECTS, ids=" on ".join)
def subject(request, demo_gguf, tiny_gguf, tmp_path_factory):
    kind, kernels = request.param
    if kind in UNCUTTABLE:
        path = write_uncuttable_gguf(tmp_path_factory.mktemp("tiny"), kind)
    else:
        path = demo_gguf if kind == "demo" else tiny_gguf()
    model = backend_of(kernels).load_model(path)
    assert model.can_cut == (kind not in UNCUTTABLE)
    yield Subject(model, TOLERANCES[kind])
    model.close()


class Subject:
    def __init__(self, model, tolerance):
        self.model, self.tolerance = model, tolerance
        self.checkpoints = set() if model.can_cut else {PREFIX}
        self.first, self.second = (self.words(0, PREFIX) + self.words(n, 6) for n in (1, 2))

    def words(self, seed, count):
        text = "The tide comes in twice a day, and the boats wait for it in the old harbour."
        draw = random.Random(seed)
        return self.model.tokenize(" ".join(draw.choices(text.split(), k=count)))[:count]

    def distance(self, logits, tokens):
        with Stepper(self.model) as fresh:
            cold = fresh.logits(tokens)
        return np.std(logits - cold) / np.std(cold)

    def check(self, stepper, request):
        distance = self.distance(stepper.history[request][-1], request.tokens[:-1])
        assert distance < self.tolerance

    def answer(self, stepper, tokens):
        request = stepper.add(tokens, checkpoints=set(self.checkpoints))
        stepper.finish()
        return request


def test_the_tolerance_tells_another_prefix_apart(subject):
    with Stepper(subject.model) as stepper:
        wrong = stepper.logits(subject.words(9, PREFIX) + subject.first[PREFIX:])
    assert subject.distance(wrong, subject.first) > 2 * subject.tolerance


def test_after_a_cache_hit(subject):
    with Stepper(subject.model, shelf_mb=64) as stepper:
        first = subject.answer(stepper, subject.first)
        branch = subject.answer(stepper, subject.second)
        turn = subject.answer(stepper, first.tokens + subject.words(3, 5))
        assert branch.cached_tokens >= PREFIX and turn.cached_tokens == len(subject.first)
        subject.check(stepper, branch)
        subject.check(stepper, turn)


def test_after_a_restore_from_disk(subject, tmp_path):
    def new_disk():
        return Disk(tmp_path, "layout", Shelf(1 << 30, subject.model.can_cut), pytest.fail)

    disk = new_disk()
    with Stepper(subject.model) as stepper:
        stepper.runner.on_saved = disk.write
        subject.answer(stepper, subject.first)
        stepper.memory.save_one_idle()
        stepper.step()
    disk.close()
    disk = new_disk()
    with Stepper(subject.model, shelf_mb=64) as stepper:
        stepper.shelf.put(disk.read(disk.shelf.prefixes.reusable(0, subject.second)[1]).result())
        request = subject.answer(stepper, subject.second)
        assert request.cached_tokens >= PREFIX
        subject.check(stepper, request)
    disk.close()


@pytest.mark.parametrize("shelf_mb", [0, 64])
def test_after_a_preemption(subject, shelf_mb):
    with Stepper(subject.model, cells=140, shelf_mb=shelf_mb) as stepper:
        requests = [stepper.add(subject.words(seed, 60), 16) for seed in (4, 5)]
        stepper.finish()
        assert stepper.scheduler.preemptions
        for request in requests:
            subject.check(stepper, request)


def test_in_a_mixed_batch(subject):
    with Stepper(subject.model, step_tokens=40, shelf_mb=64) as stepper:
        requests = [stepper.add(subject.words(6, 10), 6)]
        stepper.step()
        for tokens in (subject.first, subject.second):
            requests.append(stepper.add(tokens, 2, checkpoints=set(subject.checkpoints)))
        stepper.finish()
        assert sum(request.cached_tokens for request in requests) >= PREFIX
        for request in requests:
            subject.check(stepper, request)
