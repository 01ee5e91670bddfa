import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli.mend_flags import AllMends, SomeMends, chosen_mends
from ttft.cli.options import Host, Port, RayAddress, count_option, key_option, milliseconds_option
from ttft.cli.output import say, warn
from ttft.cli.pool_flags import PoolFlags
from ttft.cli.pull import MODEL_HELP, Quantize
from ttft.engine.settings import DEMO_MODEL, EngineSettings, Kernels, KvType
from ttft.errors import InputError
from ttft.extras import require_engine, require_ray
from ttft.schedule.policy import Policy

_DEFAULT = EngineSettings()


@dataclass(frozen=True)
class EngineFlags:
    threads: Annotated[
        int | None,
        count_option("Of each engine. Default: its share of the physical cores.", 1, 512),
    ] = None
    context: Annotated[
        int | None,
        count_option(
            "Tokens of KV cache, shared by all requests. Default: 16384, or 32768 if it fits.", 64
        ),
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

    def settings(self) -> EngineSettings:
        return EngineSettings(
            threads=self.threads,
            context_tokens=self.context,
            slots=self.slots,
            policy=self.policy,
            itl_target_ms=self.itl_target,
            kv_type=self.kv_precision,
            cache_ram_mb=self.cache_ram,
            cache_dir=self.cache_dir,
            cache_disk_mb=self.cache_disk,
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
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let web pages of this origin use it. Repeatable."),
    ] = None,
    mend: AllMends = False,
    mend_only: SomeMends = None,
    quantize: Quantize = None,
    gpu_layers: Annotated[int | None, count_option("Layers on the GPU. Default: all.", 0)] = None,
    kernels: Annotated[
        Kernels,
        typer.Option(metavar="NAME", help=f"{', '.join(Kernels)}. Auto times them, once."),
    ] = Kernels.AUTO,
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
    """Serve a model through the APIs of OpenAI, Anthropic and Ollama."""
    require_engine()
    if is_on_ray := bool(ray or pools.replicas or pools.decode_workers):
        require_ray()
    from ttft.engine.api import server
    from ttft.engine.api.service import Service
    from ttft.engine.generation import Answerer
    from ttft.engine.recipe import Recipe
    from ttft.engine.warm import read_warm_file
    from ttft.net.address import is_loopback
    from ttft.net.listener import free_address, url_of
    from ttft.net.loop import run
    from ttft.net.open_files import raise_open_file_limit
    from ttft.record.outbox import appending

    origins = list(map(_origin, allow_origin or ()))
    address = free_address(host, port)
    url = f"{url_of(address)}/v1"
    if not (api_key or is_loopback(address[0])):
        warn(f"Anyone who can reach {url} may use it. Set --api-key.")
    bodies = {place: body for path in warm or () for place, body in read_warm_file(path).items()}
    raise_open_file_limit()
    settings = engine_flags.settings()
    recipe = Recipe(model or DEMO_MODEL, quantize, gpu_layers, kernels, settings, bodies)
    engines: AbstractContextManager[Answerer] = recipe.running(say, warn)
    if is_on_ray:
        from ttft.cluster.serving import on_ray

        engines = on_ray(recipe, ray, pools.prefillers, pools.decoders, pools.routing, say, warn)
    with appending(out, warn) as on_record, engines as engine:
        mends = chosen_mends(mend, mend_only)
        service = Service(engine, recipe.name, max_queue, mends, on_record, say)
        if warning := service.preparer.format_warning():
            warn(warning)
        ready = f"Serving {recipe.name} at {url}"
        run(server.serve(service, address, api_key, origins, lambda: say(ready)))


def _origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/?#*@\s]+", origin):
        raise InputError("--allow-origin takes a scheme and a host, such as http://localhost:3000.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
