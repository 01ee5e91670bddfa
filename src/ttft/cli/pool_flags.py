"""How many engines there are and what each does, for `serve` and `simulate` alike."""

from dataclasses import dataclass
from typing import Annotated

import typer

from ttft.cli.options import count_option
from ttft.errors import InputError
from ttft.schedule.policy import Routing

MAX_WORKERS = 1024


@dataclass(frozen=True)
class PoolFlags:
    replicas: Annotated[int | None, count_option("Engines behind a router.", 1, MAX_WORKERS)] = None
    prefill_workers: Annotated[
        int | None, count_option("Engines that compute long prompts.", 1, MAX_WORKERS)
    ] = None
    decode_workers: Annotated[
        int | None, count_option("Engines that take the answers over from them.", 1, MAX_WORKERS)
    ] = None
    routing: Annotated[Routing, typer.Option(metavar="NAME", help=f"{', '.join(Routing)}.")] = (
        Routing.FIRST_TOKEN
    )

    def __post_init__(self) -> None:
        if (self.prefill_workers is None) != (self.decode_workers is None):
            raise InputError("Give --prefill-workers and --decode-workers together.")
        if self.replicas and self.decode_workers:
            raise InputError("Give --replicas or separate pools, not both.")

    @property
    def prefillers(self) -> int:
        return self.prefill_workers or 0

    @property
    def decoders(self) -> int:
        """Plain replicas, if there are no prefillers."""
        return self.replicas or self.decode_workers or 1
