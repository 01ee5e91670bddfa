"""Choosing the mends, for every command that applies them."""

from typing import Annotated

import typer

from ttft.mend.names import Mend

AllMends = Annotated[
    bool, typer.Option("--mend", help="Rewrite and warm requests, so that the cache serves more.")
]
SomeMends = Annotated[
    list[Mend] | None,
    typer.Option("--mend-only", metavar="NAME", help=f"Repeatable: {', '.join(Mend)}."),
]


def chosen_mends(wants_all: bool, only: list[Mend] | None) -> frozenset[Mend]:
    return frozenset(only or (Mend if wants_all else ()))
