"""The options that describe a load, and the checks on how they combine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli.options import RayAddress, TokenizerName, count_option, number_option
from ttft.errors import InputError
from ttft.extras import require_ray, require_tokenizers
from ttft.workload.arrivals import Arrivals

if TYPE_CHECKING:
    from ttft.runs.bench.sending import LoadPlan
    from ttft.workload.load import Load

MAX_CONCURRENCY = 65_536
MAX_RATE_PER_S = 100_000
_DEFAULT_REQUESTS = 100
_LENGTH_FORMS = "N, LOW-HIGH, normal:MEAN:DEVIATION or lognormal:MEDIAN:SIGMA"
_SYNTHETIC_ONLY = ("input_tokens", "shared_tokens", "prefix_groups")
_EXCLUDES = {
    "rate": ("concurrency",),
    "requests": ("duration",),
    "prompts": _SYNTHETIC_ONLY,
    "trace": (
        *_SYNTHETIC_ONLY,
        "output_tokens",
        "concurrency",
        "rate",
        "ramp_to",
        "prompts",
        "turns",
    ),
}
_NEEDS = {
    "arrivals": "rate",
    "burstiness": "rate",
    "prefix_groups": "shared_tokens",
    "think_time": "turns",
    "verbatim": "prompts",
    "time_scale": "trace",
    "length_scale": "trace",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_text(value: object) -> str:
    if isinstance(value, Path):
        return value.name
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class LoadFlags:
    concurrency: Annotated[
        int | None,
        count_option(
            "Closed loop: users who each send when answered. Default: 1.", 1, MAX_CONCURRENCY
        ),
    ] = None
    rate: Annotated[
        float | None, number_option("R", "Open loop: requests a second.", at_most=MAX_RATE_PER_S)
    ] = None
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replay a Mooncake or Azure trace, or ttft's records."),
    ] = None
    requests: Annotated[
        int | None, count_option(f"Default: {_DEFAULT_REQUESTS}, or a whole trace.", 1, 10**9)
    ] = None
    duration: Annotated[float | None, number_option("SECONDS", "Start requests for this long.")] = (
        None
    )
    input_tokens: Annotated[
        str | None, typer.Option(metavar="LENGTH", help=f"{_LENGTH_FORMS}. Default: 500.")
    ] = None
    output_tokens: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="The same forms. Default: 200.")
    ] = None
    arrivals: Annotated[
        Arrivals | None, typer.Option(help="Gaps at a --rate. Default: poisson.")
    ] = None
    burstiness: Annotated[
        float | None,
        number_option("X", "Gamma gaps' deviation over their mean. Default: 2.", at_most=20),
    ] = None
    ramp_to: Annotated[
        float | None,
        number_option(
            "X", "Move the rate or concurrency to this over the run.", at_most=MAX_CONCURRENCY
        ),
    ] = None
    shared_tokens: Annotated[
        int | None, count_option("Of each prompt, a prefix that its group shares.", 0)
    ] = None
    prefix_groups: Annotated[int | None, count_option("Different shared prefixes. Default: 1.")] = (
        None
    )
    turns: Annotated[
        int | None, count_option("Requests in each conversation. Default: 1.", 1, 1000)
    ] = None
    think_time: Annotated[
        float | None, number_option("SECONDS", "Between an answer and the next turn.", True)
    ] = None
    prompts: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Your prompts or request bodies: text, CSV, JSONL or ShareGPT."
        ),
    ] = None
    verbatim: Annotated[
        bool,
        typer.Option(
            "--verbatim", help="Send --prompts without the opening words that keep them fresh."
        ),
    ] = False
    time_scale: Annotated[
        float | None, number_option("X", "Multiply a trace's times: 0.5 is twice as fast.")
    ] = None
    length_scale: Annotated[
        float | None, number_option("X", "Multiply a trace's token counts.")
    ] = None
    seed: Annotated[
        int | None,
        count_option("Of arrivals and lengths; text is always new. Default: 0.", 0, 2**63),
    ] = None

    def given(self) -> dict[str, str]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: _as_text(value)
            for name, value in values.items()
            if value is not None and value is not False
        }

    def files(self) -> list[Path]:
        return [path for path in (self.trace, self.prompts) if path]

    def plan(self) -> "LoadPlan":
        from ttft.runs.bench.sending import LoadPlan

        load = self.load()
        return LoadPlan(load, self._description(load), is_verbatim=self.verbatim)

    def _description(self, load: "Load") -> dict[str, str]:
        """With the defaults spelled out, so that two runs can be told apart or alike."""
        defaults = {} if self.trace else {"output_tokens": load.output_tokens.text}
        if not load.given:
            defaults = {"input_tokens": load.input_tokens.text, **defaults}
        if load.concurrency:
            defaults = {"concurrency": str(load.concurrency), **defaults}
        elif load.rate_per_s:
            defaults = {"rate": "", "arrivals": load.arrivals.value, **defaults}
        return defaults | self.given()

    def load(self) -> "Load":
        from ttft.workload.lengths import Length
        from ttft.workload.load import Load
        from ttft.workload.turns import Job

        self._check()
        output_tokens = Length.parse(self.output_tokens or "200", "--output-tokens")
        given: tuple[Job, ...] = ()
        if self.trace:
            from ttft.inputs.traces import read_trace

            given = read_trace(self.trace, self.time_scale or 1.0, self.length_scale or 1.0)
        elif self.prompts:
            from ttft.inputs.prompts import read_prompts

            given = read_prompts(
                self.prompts, output_tokens, self.output_tokens is not None, self.turns or 1
            )
        input_tokens = Length.parse(self.input_tokens or "500", "--input-tokens")
        if (self.shared_tokens or 0) > max(input_tokens.first, input_tokens.second):
            raise InputError(
                "--shared-tokens is part of the prompt, "
                f"so raise --input-tokens from {input_tokens.text}."
            )
        return Load(
            input_tokens,
            output_tokens,
            requests=self.requests or (None if self.duration or self.trace else _DEFAULT_REQUESTS),
            duration_s=self.duration,
            concurrency=None if self.rate or self.trace else (self.concurrency or 1),
            rate_per_s=self.rate,
            ramp_to=self.ramp_to,
            arrivals=self.arrivals or (Arrivals.GAMMA if self.burstiness else Arrivals.POISSON),
            burstiness=self.burstiness or 2.0,
            shared_tokens=self.shared_tokens or 0,
            prefix_groups=self.prefix_groups or 1,
            turns=self.turns or 1,
            think_time_s=self.think_time or 0.0,
            given=given,
            seed=self.seed or 0,
        )

    def _check(self) -> None:
        given = self.given()
        for name, others in _EXCLUDES.items():
            for other in others:
                if name in given and other in given:
                    raise InputError(f"Give {flag(name)} or {flag(other)}, not both.")
        for name, needed in _NEEDS.items():
            if name in given and needed not in given:
                raise InputError(f"{flag(name)} needs {flag(needed)}.")
        if self.burstiness and self.arrivals not in (None, Arrivals.GAMMA):
            raise InputError("--burstiness needs --arrivals gamma.")
        if self.ramp_to and not self.rate and self.ramp_to % 1:
            raise InputError("--ramp-to must be a whole number of users, unless there is a --rate.")


@dataclass(frozen=True)
class SendingFlags:
    warmup: Annotated[
        int,
        count_option("Requests first, to load the model and learn its token counts.", 0, 10_000),
    ] = 2
    tokenizer: TokenizerName = None
    workers: Annotated[
        int | None,
        count_option("Processes that share the schedule. Default: one a machine.", 1, 256),
    ] = None
    ray: RayAddress = None
    yes: Annotated[
        bool, typer.Option("--yes", help="Allow more than a million tokens off loopback.")
    ] = False

    @contextmanager
    def applied_to(self, plan: "LoadPlan") -> Iterator["LoadPlan"]:
        """Stays connected to Ray meanwhile, if the workers are to be there."""
        plan = replace(plan, warmup=self.warmup, workers=self.workers or 1, has_consent=self.yes)
        if self.tokenizer:
            require_tokenizers()
            from ttft.workload.tokenizer import calibrate

            plan = replace(plan, calibration=calibrate(self.tokenizer))
        if not self.ray:
            yield plan
            return
        require_ray()
        from ttft.cluster.connection import connected

        with connected(self.ray, local_cpus=1):
            from ttft.cluster.load import hire, machines

            yield replace(plan, workers=self.workers or machines(), hire=hire)
