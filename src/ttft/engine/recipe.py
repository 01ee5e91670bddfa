"""How to bring up a warm engine, on this machine or another."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ttft.engine.backends import default_backend
from ttft.engine.chat.requests import Json
from ttft.engine.engine import Engine
from ttft.engine.settings import EngineSettings
from ttft.engine.warm import prefill
from ttft.engine.weights.pull import pull


@dataclass(frozen=True, slots=True)
class Recipe:
    model: str
    quantization: str | None
    gpu_layers: int | None
    settings: EngineSettings
    warm_bodies: dict[str, Json]

    @property
    def name(self) -> str:
        """What clients are told that the model is called."""
        path = Path(self.model)
        return path.name.removesuffix(".gguf") if path.exists() else self.model

    @contextmanager
    def running(self, warn: Callable[[str], None]) -> Iterator[Engine]:
        with closing(self.start(self.pull(), warn)) as engine:
            yield engine

    def pull(self) -> Path:
        return pull(self.model, self.quantization)

    def start(self, gguf: Path, warn: Callable[[str], None]) -> Engine:
        model = default_backend().load_model(gguf, self.gpu_layers)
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
