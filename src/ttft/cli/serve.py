from pathlib import Path
from typing import Annotated

import typer

from ttft.cli.options import count_option
from ttft.cli.output import say
from ttft.cli.pull import MODEL_HELP, Quantize


def serve(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help=f"{MODEL_HELP} Default: a small demo model."),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Listen on this address.")
    ] = "127.0.0.1",
    port: Annotated[int, count_option("0 picks a free port.", 0, 65535)] = 8000,
    threads: Annotated[int | None, count_option("Default: the physical cores.", 1, 512)] = None,
    context: Annotated[
        int | None, count_option("Tokens of KV cache, shared by all requests. Default: 16384.", 64)
    ] = None,
    slots: Annotated[int, count_option("Requests that run at once.", 1, 128)] = 16,
    quantize: Quantize = None,
    gpu_layers: Annotated[int | None, count_option("Layers on the GPU. Default: all.", 0)] = None,
) -> None:
    """Serve a model through the OpenAI API."""
    from ttft.cli.extras import require_engine

    require_engine()
    from ttft.engine import models, server
    from ttft.engine.engine import Engine, Settings
    from ttft.engine.model import Model
    from ttft.measure.loop import run

    model = model or models.DEMO_MODEL
    address = server.claim_address(host, port)
    engine = Engine(
        Model(models.pull(model, quantize), gpu_layers), Settings(threads, context, slots)
    )
    name = Path(model).name.removesuffix(".gguf") if Path(model).exists() else model
    url = f"http://{f'[{address[0]}]' if ':' in address[0] else address[0]}:{address[1]}/v1"
    run(server.serve(engine, name, address, lambda: say(f"Serving {name} at {url}")))
