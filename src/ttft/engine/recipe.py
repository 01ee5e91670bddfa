"""How to bring up a warm engine, on this machine or another."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ttft.engine.backends import backend_of
from ttft.engine.chat.requests import Json
from ttft.engine.engine import Engine
from ttft.engine.kernel_choice import choose_kernels
from ttft.engine.settings import EngineSettings, Kernels
from ttft.engine.warm import prefill
from ttft.engine.weights.pull import pull


@dataclass(frozen=True, slots=True)
class Recipe:
    model: str
    quantization: str | None
    gpu_layers: int | None
    kernels: Kernels
    settings: EngineSettings
    warm_bodies: dict[str, Json]

    @property
    def name(self) -> str:
        """What clients are told that the model is called."""
        path = Path(self.model)
        return path.name.removesuffix(".gguf") if path.exists() else self.model

    @contextmanager
    def running(self, say: Callable[[str], None], warn: Callable[[str], None]) -> Iterator[Engine]:
        gguf = self.pull()
        with closing(self.with_kernels_chosen(gguf, say).start(gguf, warn)) as engine:
            yield engine

    def pull(self) -> Path:
        return pull(self.model, self.quantization)

    def with_kernels_chosen(self, gguf: Path, say: Callable[[str], None]) -> "Recipe":
        choice = choose_kernels(self.kernels, gguf, self.settings, self.gpu_layers, say)
        say(str(choice))
        return replace(self, kernels=choice.kernels)

    def start(self, gguf: Path, warn: Callable[[str], None]) -> Engine:
        """Once the kernels are chosen."""
        model = backend_of(self.kernels).load_model(gguf, self.gpu_layers)
        if model.placement_warning:
            warn(model.placement_warning)
        engine = Engine(model, self.settings, warn)
        engine.start()
        try:
            prefill(engine, self.warm_bodies)
        except BaseException:
            engine.close()
            raise
        return engine
