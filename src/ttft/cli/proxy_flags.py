"""The proxy's flags, which `ttft proxy` and `ttft run` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.mend_flags import AllMends, SomeMends, chosen_mends
from ttft.cli.options import count_option, milliseconds_option
from ttft.proxy.settings import ProxySettings
from ttft.schedule.policy import Routing

if TYPE_CHECKING:
    from ttft.record.outbox import Rotation

_DEFAULT = ProxySettings(urls=())


@dataclass(frozen=True)
class ProxyFlags:
    host: options.Host = "127.0.0.1"
    out: options.RecordsFile = None
    rotate_at: Annotated[
        float, options.number_option("MB", "At this size FILE becomes FILE.1, then FILE.2.")
    ] = 100
    keep_files: Annotated[
        int | None, count_option("Delete all but the newest N of those. Default: keep all.")
    ] = None
    keep_prompts: Annotated[
        bool, typer.Option("--keep-prompts", help="Record request bodies, for lint and replay.")
    ] = False
    ask_usage: Annotated[
        bool | None,
        typer.Option(
            "--ask-usage/--no-ask-usage",
            help="Ask for token counts where a client does not. Default: `run` does.",
        ),
    ] = None
    mend: AllMends = False
    mend_only: SomeMends = None
    warm_paid: Annotated[
        bool, typer.Option("--warm-paid", help="With --mend, warm an upstream that may charge.")
    ] = False
    page_key: Annotated[
        str | None, options.key_option("TTFT_PAGE_KEY", "Demand this key for /_ttft/.")
    ] = None
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="On loopback, also answer to this Host. Repeatable."),
    ] = None
    ca_file: options.CaFile = None
    routing: Annotated[
        Routing, typer.Option(metavar="NAME", help=f"Among replicas: {', '.join(Routing)}.")
    ] = _DEFAULT.routing
    max_in_flight: Annotated[
        int | None, count_option("For each replica. Other requests wait here, shortest first.")
    ] = None
    max_queue: Annotated[int, count_option("Waiting requests; more get a 429.", 0, 10_000)] = (
        _DEFAULT.max_queue
    )
    first_token_deadline: Annotated[
        float | None, milliseconds_option("With no token by then, try another upstream.")
    ] = None
    hedge: Annotated[
        float | None,
        options.share_option("At the deadline race a second try, for at most this share, e.g. 5%."),
    ] = None
    fallback: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The last resort. It never gets a client's credentials."),
    ] = None
    fallback_key_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Holds the fallback's own key.")
    ] = None
    fallback_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask of the fallback.")
    ] = None
    keep_warm: Annotated[
        bool, typer.Option("--keep-warm", help="Keep connections open. Any flag above does too.")
    ] = False
    keep_loaded: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Ping this model whenever it is idle.")
    ] = None

    def settings(self, urls: Sequence[str], port: int, usually_asks_usage: bool) -> ProxySettings:
        return ProxySettings(
            urls,
            host=self.host,
            port=port,
            ca_file=self.ca_file,
            routing=self.routing,
            max_in_flight=self.max_in_flight,
            max_queue=self.max_queue,
            deadline_ms=self.first_token_deadline,
            hedge_share=self.hedge or 0.0,
            fallback_url=self.fallback,
            fallback_key_env=self.fallback_key_env,
            fallback_model=self.fallback_model,
            keeps_warm=self.keep_warm,
            loaded_model=self.keep_loaded,
            keeps_prompts=self.keep_prompts,
            asks_usage=usually_asks_usage if self.ask_usage is None else self.ask_usage,
            mends=chosen_mends(self.mend, self.mend_only),
            warms_paid=self.warm_paid,
            page_key=self.page_key,
            allowed_hosts=self.allow_host or (),
        )

    def rotation(self) -> "Rotation":
        from ttft.record.outbox import Rotation

        return Rotation(round(self.rotate_at * 2**20), self.keep_files)
