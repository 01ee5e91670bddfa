"""One of an application's requests, while it is being traced."""

import time
from typing import TYPE_CHECKING, Any

from ttft.record.record import Record
from ttft.sdk import sinks
from ttft.sdk.scopes import Scope

if TYPE_CHECKING:
    from ttft.sdk.call import Call


class Request:
    """It is recorded once its block has ended and its model calls are closed, in either order."""

    def __init__(self, outer: Scope | None, dimensions: dict[str, Any]) -> None:
        self.received_at = time.time()
        self.root = Scope(self, None, outer)
        self.dimensions = dimensions
        self.marks_ns: dict[str, int] = {}
        self.calls: list[Call] = []
        self.error: type[BaseException] | None = None
        self.trace_parent = sinks.trace_parent()
        self.is_wanted = (
            True  # The middleware traces every route, but keeps only those with a model.
        )
        self.is_served = False  # By the middleware.
        self.forwarded: tuple[int, Call | None] | None = None
        self.answered_ns: int | None = None  # Background tasks may keep the block open after this.
        self._holders: set[object] = {self.root}
        self._unsent = [True]
        self._record: Record | None = None

    def hold(self, holder: object) -> None:
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders and self.is_wanted:
            try:
                self._unsent.pop()  # Atomic, where two threads finish together.
            except IndexError:
                return
            sinks.send(self.record)

    def record(self) -> Record:
        """Called off the request's path."""
        from ttft.sdk.recording import to_record

        if self._record is None:
            self._record = to_record(self)
        return self._record
