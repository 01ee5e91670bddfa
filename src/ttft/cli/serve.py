import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli.options import Host, Port, RayAddress, count_option, key_option, milliseconds_option
from ttft.cli.output import say, warn
from ttft.cli.pool_flags import PoolFlags
from ttft.cli.pull import MODEL_HELP, Quantize
from ttft.engine.settings import DEMO_MODEL, KvType, Settings, default_threads
from ttft.extras import require_engine, require_ray
from ttft.schedule.policy import Policy
from ttft.units import counted

if TYPE_CHECKING:
    from ttft.engine.backend import Backend
    from ttft.engine.recipe import Recipe

_DEFAULT = Settings()


@dataclass(frozen=True)
class EngineFlags:
    threads: Annotated[
        int | None,
        count_option("Of each engine. Default: its share of the physical cores.", 1, 512),
    ] = None
    context: Annotated[
        int | None, count_option("Tokens of KV cache, shared by all requests. Default: 16384.", 64)
    ] = None
    slots: Annotated[int, count_option("Requests that run at once.", 1, 128)] = _DEFAULT.slots
    policy: Annotated[
        Policy, typer.Option("--policy", metavar="POLICY", help=f"{', '.join(Policy)}.")
    ] = _DEFAULT.policy
    itl_target: Annotated[
        float | None,
        milliseconds_option(
            "The longest that a step, and so a gap between tokens, should take. "
            "Default: about what 128 prompt tokens take."
        ),
    ] = None
    kv_precision: Annotated[
        KvType, typer.Option(metavar="P", help=f"Of the KV cache: {', '.join(KvType)}.")
    ] = _DEFAULT.kv_type
    cache_ram: Annotated[
        int, count_option("Memory for prefixes that leave the KV cache.", 0, metavar="MB")
    ] = _DEFAULT.cache_ram_mb
    cache_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep prefixes, and so prompts, here across restarts."),
    ] = None
    cache_disk: Annotated[
        int, count_option("This model's room in --cache-dir.", 0, metavar="MB")
    ] = _DEFAULT.cache_disk_mb

    def settings(self) -> Settings:
        return Settings(
            self.threads,
            self.context,
            self.slots,
            self.policy,
            self.itl_target,
            self.kv_precision,
            self.cache_ram,
            self.cache_dir,
            self.cache_disk,
        )


def serve(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Default: a small demo model."),
    ] = None,
    *,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[str | None, key_option("TTFT_API_KEY", "Demand this key.")] = None,
    quantize: Quantize = None,
    gpu_layers: Annotated[int | None, count_option("Layers on the GPU. Default: all.", 0)] = None,
    engine_flags: EngineFlags,
    pools: PoolFlags,
    ray: RayAddress = None,
    max_queue: Annotated[int, count_option("Waiting requests; more get a 429.", 0)] = 128,
    warm: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Prefill this system prompt, or these request bodies. Repeatable."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a record of each request.")
    ] = None,
) -> None:
    """Serve a model through the OpenAI API."""
    require_engine()
    if is_on_ray := bool(ray or pools.replicas or pools.decode_workers):
        require_ray()
    from ttft.engine import server
    from ttft.engine.recipe import Recipe
    from ttft.engine.service import Service
    from ttft.engine.warm import read_warm_file
    from ttft.net.address import is_loopback
    from ttft.net.listener import url_of
    from ttft.net.loop import run
    from ttft.net.open_files import raise_open_file_limit
    from ttft.record.outbox import appending

    model = model or DEMO_MODEL
    name = Path(model).name.removesuffix(".gguf") if Path(model).exists() else model
    address = server.claim_address(host, port)
    url = f"{url_of(address)}/v1"
    if not (api_key or is_loopback(address[0])):
        warn(f"Anyone who can reach {url} may use it. Set --api-key.")
    bodies = {place: body for path in warm or () for place, body in read_warm_file(path).items()}
    raise_open_file_limit()
    recipe = Recipe(model, quantize, gpu_layers, engine_flags.settings(), bodies)
    backend = _on_ray(recipe, pools, ray) if is_on_ray else _here(recipe)
    with appending(out, warn) as on_record, backend as engine:
        service = Service(engine, name, max_queue, on_record)
        run(server.serve(service, address, api_key, lambda: say(f"Serving {name} at {url}")))


@contextlib.contextmanager
def _here(recipe: "Recipe") -> Iterator["Backend"]:
    with contextlib.closing(recipe.start(recipe.pull(), warn)) as engine:
        yield engine


@contextlib.contextmanager
def _on_ray(recipe: "Recipe", pools: PoolFlags, address: str | None) -> Iterator["Backend"]:
    from ttft.cluster.connection import LOCAL, connected

    address, workers = address or LOCAL, pools.prefillers + pools.decoders
    path = recipe.pull()
    if address == LOCAL:  # Engines may share cores here, if the user wants more than there are.
        threads = recipe.settings.threads or max(default_threads() // workers, 1)
        settings = replace(recipe.settings, threads=threads)
        recipe = replace(recipe, model=str(path), quantization=None, settings=settings)
    elif Path(recipe.model).exists():
        recipe = replace(recipe, model=str(Path(recipe.model).absolute()))
    with connected(address, workers * (recipe.settings.threads or 1)):
        from ttft.cluster.engines import Engines
        from ttft.cluster.nodes import live_nodes

        say(f"Starting {counted(workers, 'engine')} on {counted(len(live_nodes()), 'machine')}.")
        engines = Engines(path, recipe, pools.prefillers, pools.decoders, pools.routing, warn)
        for title in engines.start():
            say(f"Ready: {title}")
        yield engines
