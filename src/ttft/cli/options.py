"""Options that several commands share."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.errors import InputError
from ttft.wire.api import Api

if TYPE_CHECKING:
    from ttft.measure.endpoint import Endpoint


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("must be a number above 0")
    return value


def seconds_option(help: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        *names, metavar="SECONDS", callback=positive, help=help
    )
    return option


def count_option(
    help: str, at_least: int = 1, at_most: int = 10_000_000
) -> typer.models.OptionInfo:
    def check(value: int | None) -> int | None:
        if value is not None and not at_least <= value <= at_most:
            raise typer.BadParameter(f"must be from {at_least} to {at_most:,}")
        return value

    option: typer.models.OptionInfo = typer.Option(metavar="N", callback=check, help=help)
    return option


URL_HELP = "The endpoint: bare, with /v1, or the full path."
RecordsFile = Annotated[Path, typer.Argument(metavar="FILE", help="Records, or a doctor's folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ApiName = Annotated[
    Api | None, typer.Option("--api", metavar="API", help=f"{', '.join(Api)}. Detected if omitted.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", metavar="NAME", help="Detected if omitted.")
]
ApiKeyEnv = Annotated[
    str | None,
    typer.Option(
        metavar="VARIABLE",
        help="Send the key in this environment variable. Otherwise TTFT_API_KEY, or a provider's "
        "own variable if the host is that provider's.",
    ),
]
Headers = Annotated[
    list[str] | None,
    typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="Add a header. Repeatable."),
]
ExtraBody = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="Merge into every request body; null removes a field."),
]
CaFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Trust this certificate authority (PEM).")
]
ConnectTimeout = Annotated[float, seconds_option("For DNS, TCP and TLS together.")]
FirstTokenTimeout = Annotated[float, seconds_option("From sending to the first token.")]
StallTimeout = Annotated[float, seconds_option("Between two tokens.")]


def make_endpoint(
    url: str,
    api: Api | None,
    model: str | None,
    api_key_env: str | None,
    headers: list[str] | None,
    extra_body: str | None,
    ca_file: Path | None,
    timeouts_s: tuple[float, float, float],
) -> "Endpoint":
    from ttft.measure.endpoint import Endpoint, EndpointOptions, Timeouts

    try:
        extra = json.loads(extra_body or "{}")
        json.dumps([extra, model], ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not valid JSON: {error}.") from None
    if not isinstance(extra, dict):
        raise InputError("--extra-body must be a JSON object, such as '{\"temperature\": 0}'.")
    return Endpoint(
        EndpointOptions(
            url,
            api,
            model,
            api_key_env,
            tuple(headers or ()),
            extra,
            ca_file,
            Timeouts(*timeouts_s),
        )
    )
