"""Bringing up engines on Ray."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ttft.cluster.connection import LOCAL, connected
from ttft.engine.generation import Answerer
from ttft.engine.recipe import Recipe
from ttft.engine.settings import default_threads
from ttft.schedule.policy import Routing
from ttft.units import counted


@contextlib.contextmanager
def on_ray(
    recipe: Recipe,
    address: str | None,
    prefillers: int,
    decoders: int,
    routing: Routing,
    say: Callable[[str], None],
    warn: Callable[[str], None],
) -> Iterator[Answerer]:
    address = address or LOCAL
    workers = prefillers + decoders
    path = recipe.pull()
    if address == LOCAL:  # Engines may share cores here, if the user wants more than there are.
        threads = recipe.settings.threads or max(default_threads() // workers, 1)
        settings = replace(recipe.settings, threads=threads)
        recipe = replace(recipe, model=str(path), quantization=None, settings=settings)
    elif Path(recipe.model).exists():
        recipe = replace(recipe, model=str(Path(recipe.model).absolute()))
    recipe = recipe.with_kernels_chosen(path, say)  # Here, as every engine must have the same.
    with connected(address, workers * (recipe.settings.threads or 1)):
        from ttft.cluster.engines import Engines
        from ttft.cluster.nodes import live_nodes

        say(f"Starting {counted(workers, 'engine')} on {counted(len(live_nodes()), 'machine')}.")
        engines = Engines(path, recipe, prefillers, decoders, routing, warn)
        for title in engines.start():
            say(f"Ready: {title}")
        yield engines
