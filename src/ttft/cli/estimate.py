import itertools
import math
import os
from typing import Annotated, Any

import typer

from ttft.cli import machine_flags, options
from ttft.cli.options import count_option, milliseconds_option, number_option
from ttft.cli.output import emit
from ttft.errors import InputError

_MAX_ESTIMATES = 1000
_MAX_TOKENS = 10_000_000


def _several(metavar: str, help: str, name: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def estimate(
    *,
    models: Annotated[
        list[str] | None, _several("MODEL", machine_flags.MODEL_HELP, "--model")
    ] = None,
    hardware: Annotated[list[str], _several("NAME", machine_flags.HARDWARE_HELP, "--hardware")],
    input_tokens: Annotated[
        list[str] | None, _several("N", "Prompt length. Default: 2000.", "--input-tokens")
    ] = None,
    precisions: Annotated[
        list[str] | None, _several("P", machine_flags.PRECISION_HELP, "--precision")
    ] = None,
    tensor_parallel: Annotated[
        list[str] | None, _several("N", "Devices. Default: 1.", "--tensor-parallel")
    ] = None,
    engines: Annotated[
        list[str] | None, _several("NAME", machine_flags.ENGINE_HELP, "--engine")
    ] = None,
    output_tokens: Annotated[int, count_option("Answer length.")] = 200,
    cached_tokens: Annotated[int, count_option("Of the prompt, a cached prefix.", 0)] = 0,
    kv_precision: machine_flags.KvPrecision = None,
    cpu_layers: machine_flags.CpuLayers = None,
    profiled_model: machine_flags.ProfiledModel = None,
    round_trip: Annotated[float | None, milliseconds_option("To the server and back.")] = None,
    new_connection: Annotated[
        bool, typer.Option("--new-connection", help="Add TCP's and TLS's round trips.")
    ] = False,
    cold: Annotated[bool, typer.Option("--cold", help="Load the weights first.")] = False,
    disk_speed: Annotated[float, number_option("GB/S", "How fast they load.")] = 2.0,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Predict one request's times from a model and its hardware.

    The first six options each take several values, as A,B or repeated, for a table and a plot.
    """
    import msgspec

    from ttft.predict import estimate as calculator
    from ttft.predict.machine import Wish, find_machine
    from ttft.render.estimate import estimate_report

    if new_connection and not round_trip:
        raise InputError("--new-connection needs --round-trip.")
    names = [_values(given) or [None] for given in (hardware, models, engines, precisions)]
    devices = _counts(tensor_parallel or ["1"], "--tensor-parallel", machine_flags.MAX_DEVICES)
    lengths = _counts(input_tokens or ["2000"], "--input-tokens", _MAX_TOKENS)
    if math.prod(map(len, names)) * len(devices) * len(lengths) > _MAX_ESTIMATES:
        raise InputError(f"That is more than the limit of {_MAX_ESTIMATES:,} combinations.")
    found = []
    for (place, model, engine, precision), count, tokens in itertools.product(
        itertools.product(*names), devices, lengths
    ):
        wish = Wish(
            place or "",
            model=model,
            engine=engine,
            precision=precision,
            devices=count,
            kv_precision=kv_precision,
            cpu_layers=cpu_layers,
            profiled_model=profiled_model,
        )
        call = calculator.Call(
            input_tokens=tokens,
            output_tokens=output_tokens,
            cached_tokens=cached_tokens,
            round_trip_ms=round_trip or 0.0,
            is_new_connection=new_connection,
            load_gb_s=disk_speed if cold else None,
        )
        found.append(calculator.estimate(find_machine(wish, tokens + output_tokens), call))
    only = msgspec.structs.asdict(found[0]) if len(found) == 1 else {}
    emit(estimate_report(found), {**only, "estimates": found}, as_json=as_json, html=html)


def _values(given: list[str] | None) -> list[str | None]:
    """A device's figures, and a file's name, may hold commas of their own."""
    values: list[str] = []
    for text in given or ():
        is_one = "=" in text or os.path.exists(text)  # noqa: PTH110 (Path raises on a long name)
        values += [text.strip()] if is_one else map(str.strip, text.split(","))
    return list(dict.fromkeys(filter(None, values)))


def _counts(given: list[str], flag: str, at_most: int) -> list[int]:
    """Takes 8k for 8,192."""
    try:
        texts = [(text or "").lower() for text in _values(given)]
        counts = [
            int(text.removesuffix("k")) * (1024 if text.endswith("k") else 1) for text in texts
        ]
        if counts and all(0 < count <= at_most for count in counts):
            return counts
    except ValueError:
        pass
    raise InputError(f"{flag} takes whole numbers from 1 to {at_most:,}, such as 2 or 2,4,8.")
