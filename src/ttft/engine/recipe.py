"""How to bring up a warm engine, on this machine or another."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ttft.engine import models
from ttft.engine.engine import Engine
from ttft.engine.model import Model
from ttft.engine.requests import Json
from ttft.engine.settings import Settings
from ttft.engine.warm import prefill


@dataclass(frozen=True, slots=True)
class Recipe:
    model: str
    quantization: str | None
    gpu_layers: int | None
    settings: Settings
    warm_bodies: dict[str, Json]

    def pull(self) -> Path:
        return models.pull(self.model, self.quantization)

    def start(self, gguf: Path, warn: Callable[[str], None]) -> Engine:
        model = Model(gguf, self.gpu_layers)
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
