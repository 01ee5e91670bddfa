"""Options that several commands share."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ttft.errors import InputError
from ttft.net.transport import Transport

if TYPE_CHECKING:
    from ttft.inputs.sources import Loaded
    from ttft.net.endpoint import Endpoint, EndpointOptions
    from ttft.record.slo import Slo


def number_option(metavar: str, help: str, allows_zero: bool = False, at_most: float = 1e9) -> Any:
    def check(value: float | None) -> float | None:
        if value is None or 1e-6 <= value <= at_most or (allows_zero and value == 0):
            return value
        raise typer.BadParameter(
            f"must be a number {'from' if allows_zero else 'above'} 0, up to {at_most:,.0f}"
        )

    return typer.Option(metavar=metavar, callback=check, help=help)


def milliseconds_option(help: str) -> Any:
    """Takes 200, 200ms or 0.2s."""

    def parse(text: str | float) -> float:
        match = re.fullmatch(r"(\d*\.?\d+)\s*(ms|s)?", str(text).strip().lower())
        if not match or not 0 < float(match[1]) <= 1e9:
            raise typer.BadParameter("must be a time above 0, such as 200 or 200ms")
        return float(match[1]) * (1000 if match[2] == "s" else 1)

    return typer.Option(metavar="MS", parser=parse, help=help)


def count_option(
    help: str, at_least: int = 1, at_most: int = 10_000_000, metavar: str = "N"
) -> Any:
    def check(value: int | None) -> int | None:
        if value is not None and not at_least <= value <= at_most:
            raise typer.BadParameter(f"must be from {at_least} to {at_most:,}")
        return value

    return typer.Option(metavar=metavar, callback=check, help=help)


def share_option(help: str) -> Any:
    """Takes 5% or 0.05."""

    def parse(text: str | float) -> float:
        match = re.fullmatch(r"(\d*\.?\d+)\s*(%)?", str(text).strip())
        if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) <= 1:
            raise typer.BadParameter("must be a share above 0, such as 5% or 0.05")
        return share

    return typer.Option(metavar="SHARE", parser=parse, help=help)


def one_of(names: Sequence[str], name: str | None) -> str | None:
    """For a list that is too heavy to load for `--help`, and so can't be the option's type."""
    if name is not None and name not in names:
        raise typer.BadParameter(f"{name!r} is not one of {', '.join(map(repr, names))}.")
    return name


def _api(name: str | None) -> str | None:
    from ttft.apis.known import API_NAMES

    return one_of(API_NAMES, name)


def key_option(variable: str, help: str) -> Any:
    def check(key: str | None) -> str | None:
        if key is not None and not (key.strip() and key.isascii() and key.isprintable()):
            raise typer.BadParameter("must be one line of ASCII, and not empty")
        return key

    help += " The variable keeps it out of the process list."
    return typer.Option(metavar="KEY", envvar=variable, callback=check, help=help)


Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Listen on this address.")]
Port = Annotated[int, count_option("0 picks a free port.", 0, 65535)]
RayAddress = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Put the workers on this Ray cluster: HOST:PORT, auto, or local to start one.",
    ),
]
CaFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Trust this certificate authority (PEM).")
]
_API_HELP = (
    "openai-chat, openai-completions, openai-responses, anthropic, gemini, ollama, "
    "llama-completion, sglang-generate. Detected if omitted."
)
URL_HELP = "The endpoint: bare, with /v1, or the full path."
FILES_HELP = "Records, tables, OTLP JSON or other load testers' results; or folders of them."
RequestFiles = Annotated[list[Path], typer.Argument(metavar="FILE", help=FILES_HELP)]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="OURS=THEIRS",
        help="Name a table's column, e.g. ttft_s=wait. Repeatable.",
    ),
]
ProfileFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A doctor's profile of the server, or its folder."),
]
InFlightCap = Annotated[
    int | None, count_option("Cap on requests at once. Default: 4, or 16 on loopback.", 1, 1024)
]
TotalTokensCap = Annotated[
    int | None,
    count_option("Cap on tokens in all. Default: 100000, or none on loopback.", 100, 10**9),
]
TokenizerName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Count by this tokenizer.json or Hugging Face model."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
HtmlFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write a page that opens offline.")
]
SloText = Annotated[
    str | None,
    typer.Option(
        "--slo",
        metavar="LIMITS",
        help="Exit 1 unless met, e.g. 'ttft.p95<500ms,itl.p95<50ms,errors<1%'.",
    ),
]
RecordsFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The records. Default: under ttft-runs/.")
]


def parse_slo(text: str | None) -> "Slo | None":
    from ttft.record.slo import Slo

    return None if text is None else Slo.parse(text)


def parse_columns(column_names: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in column_names or ()]
    if not all(all(pair) for pair in pairs):
        raise InputError("--column takes OURS=THEIRS, such as ttft_ms=first_token_latency.")
    return {ours.strip(): theirs for ours, _, theirs in pairs}


def load_files(
    paths: list[Path],
    column_names: list[str] | None,
    is_wide: bool = False,
    is_unbroken: bool = False,
) -> "Loaded":
    from ttft.inputs.sources import load

    return load(paths, parse_columns(column_names), is_wide, is_unbroken)


@dataclass(frozen=True)
class EndpointFlags:
    api: Annotated[
        str | None,
        typer.Option("--api", metavar="API", callback=_api, help=_API_HELP),
    ] = None
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Detected if omitted.")] = None
    transport: Annotated[
        Transport, typer.Option(metavar="NAME", help=f"{', '.join(Transport)}.")
    ] = Transport.HTTP1
    api_key_env: Annotated[
        str | None,
        typer.Option(
            metavar="VARIABLE",
            help="Send the key in this environment variable. Otherwise TTFT_API_KEY, or a "
            "provider's own variable if the host is that provider's.",
        ),
    ] = None
    header: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="Add a header. Repeatable."),
    ] = None
    extra_body: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Merge into every request body; null removes a field."),
    ] = None
    ca_file: CaFile = None
    connect_timeout: Annotated[
        float, number_option("SECONDS", "For DNS, TCP and TLS together.")
    ] = 10
    first_token_timeout: Annotated[
        float, number_option("SECONDS", "From sending to the first token.")
    ] = 120
    stall_timeout: Annotated[float, number_option("SECONDS", "Between two tokens.")] = 60

    def endpoint(self, url: str) -> "Endpoint":
        from ttft.net.endpoint import Endpoint

        return Endpoint(self.options(url))

    def options(self, url: str) -> "EndpointOptions":
        from ttft.apis.known import api_named
        from ttft.net.endpoint import EndpointOptions, Timeouts

        try:
            extra = json.loads(self.extra_body or "{}")
            json.dumps(extra, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            raise InputError(f"--extra-body is not valid JSON: {error}.") from None
        if not isinstance(extra, dict):
            raise InputError("--extra-body must be a JSON object, such as '{\"temperature\": 0}'.")
        if self.model is not None and not (self.model and self.model.isprintable()):
            raise InputError("--model must be a name on one line.")
        return EndpointOptions(
            url,
            api=api_named(self.api) if self.api else None,
            model=self.model,
            api_key_env=self.api_key_env,
            headers=tuple(self.header or ()),
            extra_body=extra,
            ca_file=self.ca_file,
            timeouts=Timeouts(self.connect_timeout, self.first_token_timeout, self.stall_timeout),
            transport=self.transport,
        )
