"""How to start a copy of a server, and which of its settings are worth a trial."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ttft.apis.request import Body
from ttft.servers.command import Option, ServerCommand
from ttft.servers.remedy import Flags, RequestField, Variable

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Demand:
    """What a workload asks of a server, and what the machine has."""

    concurrency: int
    conversations: int  # That take turns. Side requests count as one.
    longest_tokens: int  # Of a prompt with its answer.
    has_mixed_lengths: bool  # Short prompts arrive while long ones are read.
    longest_pause_s: float
    models: int
    body: Body  # A typical request.
    cores: int | None  # Physical ones. None if the server is on another machine.
    cpus: int | None  # With each core's second thread.
    has_gpu: bool

    @property
    def prompts_to_hold(self) -> int:
        return max(self.concurrency, self.conversations)


@dataclass(frozen=True, slots=True)
class Knob:
    """A change that may shorten the wait. Only a trial can tell."""

    remedy: Flags | Variable | RequestField
    why: str  # A clause, with no full stop.
    is_hunch: bool = False  # Nothing is known to be wrong, so it is tried last.
    is_about_cache: bool = False  # It may help only together with another such change.
    needs_pause_s: float = 0.0  # It helps only after so long a pause.
    along_with: tuple[Variable, ...] = ()  # It does nothing without these.


@dataclass(frozen=True, kw_only=True)
class ServerLaunch:
    programs: tuple[tuple[str, ...], ...]  # The words that start it. A path's last part will do.
    variable_prefixes: tuple[str, ...]
    options: Sequence[Option] = ()
    usual_port: int
    ready_page: str = "/health"
    knobs: Callable[[ServerCommand, Demand], Iterable[Knob]]
    request_knobs: Callable[[Demand], Iterable[Knob]] = lambda demand: ()  # For its own API.
    # A copy goes without these, which would write to the user's files or shut our client out.
    copy_drops: tuple[str, ...] = ()
    copy_variables: Mapping[str, str] = field(default_factory=dict)
    address_variable: str | None = None  # If it takes no --host and --port.
    serves_many_models: bool = False
    weights_flag: str | None = None  # That names a GGUF.

    def copy_at(self, command: ServerCommand, port: int) -> ServerCommand:
        copy = command.without(*self.copy_drops).with_variables(self.copy_variables)
        if self.address_variable:
            return copy.with_variables({self.address_variable: f"{LOOPBACK}:{port}"})
        return copy.with_flags(["--host", LOOPBACK, "--port", str(port)])

    def address_of(self, command: ServerCommand) -> str:
        """Where the user's own server will be, seen from its machine."""
        address = command.variables.get(self.address_variable or "", "")
        port = command.value("--port") or address.rstrip("/").rpartition(":")[2]
        return f"localhost:{port if port.isdecimal() else self.usual_port}"

    def dropped_variables(self) -> set[str]:
        dropped = (each for each in self.options if set(each.names) & set(self.copy_drops))
        return {each.variable for each in dropped if each.variable}
