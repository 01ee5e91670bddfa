"""How a run tells of its progress. It prints nothing itself."""

from typing import TYPE_CHECKING

from ttft.record.record import Record
from ttft.record.run import Probe
from ttft.workload.load import Load

if TYPE_CHECKING:
    from ttft.diagnose.verdicts.fix import ChangeTrial


class Observer:
    """Ignores everything: override what is wanted. It is called between tokens, so be quick."""

    def on_notice(self, text: str) -> None:
        """A sentence for the user, such as what is about to be sent."""

    def on_start(self) -> None:
        """The first request is about to go."""

    def on_probe(self, probe: Probe) -> None:
        """The doctor begins a probe."""

    def on_level(self, label: str, load: Load) -> None:
        """A level of load begins."""

    def on_trial(self, change: str, left_s: float) -> None:
        """`fix` begins to measure something. The time left is a guess, for the whole run."""

    def on_trial_end(self, trial: "ChangeTrial") -> None:
        """A change has been judged."""

    def on_record(self, record: Record) -> None:
        """A request has ended."""


UNOBSERVED = Observer()
