"""A mend that keeps failing turns itself off for a while."""

from collections import Counter

from ttft.mend.names import Mend

RESTING_REQUESTS = 100
SPARES_NOTHING = "it spares the upstream nothing"
IS_REFUSED = "the upstream refuses its requests"
_FAILURES_TO_REST = 4
_FAILURES_A_HARM = 2  # One may be chance.


class Probation:
    """For one caller's requests to one model."""

    def __init__(self) -> None:
        self._failures = Counter[Mend]()  # In a row.
        self._resting = Counter[Mend]()  # For so many more requests.

    def is_on(self, mend: Mend) -> bool:
        return not self._resting[mend]

    def count_request(self) -> None:
        self._resting -= Counter(self._resting.keys())

    def on_success(self, mend: Mend) -> None:
        del self._failures[mend]

    def on_failure(self, mend: Mend, did_harm: bool = False) -> bool:
        """Whether the mend now turns off."""
        self._failures[mend] += _FAILURES_A_HARM if did_harm else 1
        if self._failures[mend] < _FAILURES_TO_REST:
            return False
        del self._failures[mend]
        self._resting[mend] = RESTING_REQUESTS
        return True


def rest_notice(mend: Mend, why: str) -> str:
    return f"The mend {mend} is off for the next {RESTING_REQUESTS} requests: {why}."
