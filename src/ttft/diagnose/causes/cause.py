"""What a cause's file gives: a rule for each kind of evidence in which it can show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.prompts.replay import Replay
from ttft.diagnose.traffic.books import Traffic
from ttft.record.run import ServerFacts
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server

Seen = Price | Traffic | Fleet | Replay


def _nothing(seen: Seen) -> Iterable[Claim]:
    return ()


@dataclass(frozen=True, slots=True)
class Cause:
    name: str
    # What is wrong, as a headline says it: a sentence, without its full stop.
    summary: str = field(kw_only=True)
    in_probes: Callable[[Price], Iterable[Claim]] = _nothing
    in_traffic: Callable[[Traffic], Iterable[Claim]] = _nothing
    in_metrics: Callable[[Fleet], Iterable[Claim]] = _nothing
    in_prompts: Callable[[Replay], Iterable[Claim]] = _nothing
    # Waste, as against the price of work that someone wanted, is told even within the target.
    is_waste: bool = False
    # The doctor's reference request does not meet it, so its meeting the target says nothing.
    is_beside_the_reference: bool = False
    # It spoils the answers, and so comes before any saving.
    is_gravest: bool = False

    def claims_on(self, seen: Seen) -> Iterable[Claim]:
        match seen:
            case Price():
                return self.in_probes(seen)
            case Traffic():
                return self.in_traffic(seen)
            case Fleet():
                return self.in_metrics(seen)
            case Replay():
                return self.in_prompts(seen)


def remedies_for(
    server: Server,
    lever: Lever | None = None,
    amount: int | None = None,
    *,
    own: str,
    hosted: str | None = None,
    facts: ServerFacts | None = None,
    model: str = "",
) -> list[Remedy]:
    """The server's setting if it has one; else advice for one's own server, or for a hosted API."""
    if lever and (settings := server.remedies(lever, amount, facts, model)):
        return settings
    return [Advice(hosted if hosted and server.is_hosted else own)]
