"""Where records go. Each sink has an outbox of its own, so one that hangs holds up no other."""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ttft.record.outbox import Outbox, append
from ttft.record.record import Line, Record

DEFAULT_PATH = "ttft-runs/traces.jsonl"
_BEHIND_RECORDS = 256

Pending = Callable[[], Line]  # Built by the sink's thread.


@dataclass(eq=False)
class _Setup:
    outboxes: list[Outbox[Pending]] = field(default_factory=list)
    file_outbox: Outbox[Pending] | None = None  # Also among the others.
    keeps_prompts: bool = False
    trace_parent: Callable[[], str | None] | None = None
    dropped_earlier: int = 0


_setup: _Setup | None = None
_configuring = threading.RLock()


def configure(
    path: str | os.PathLike[str] | None = DEFAULT_PATH,
    *,
    otel: Any = False,
    prometheus: Any = False,
    keep_prompts: bool = False,
) -> None:
    """Say where records go. Without this, to the file in TTFT_RECORDS, or else the default.

    `path` may be None, for no file. `otel` is True or a TracerProvider, and `prometheus` is True
    or a CollectorRegistry. `keep_prompts` puts each request's body in the file.
    """
    global _setup
    setup = _Setup(keeps_prompts=keep_prompts)
    sinks: dict[str, Callable[[list[Line]], object]] = {}
    if path is not None:
        file = Path(path).expanduser().absolute()
        sinks[str(file)] = lambda lines: append(file, lines)
    try:
        if otel:
            from ttft.sdk.otel import SpanWriter, current_trace_parent

            setup.trace_parent = current_trace_parent
            sinks["OpenTelemetry"] = _of_records(SpanWriter(None if otel is True else otel))
        if prometheus:
            from ttft.sdk.prometheus import metrics_in

            metrics = metrics_in(None if prometheus is True else prometheus, dropped_records)
            sinks["Prometheus"] = _of_records(metrics)
    except ImportError as error:
        raise ImportError(f"{error}. Install ttft with its extra: pip install '.[otel]'") from None
    with _configuring:
        setup.outboxes = [_outbox(name, sink) for name, sink in sinks.items()]
        setup.file_outbox = None if path is None else setup.outboxes[0]
        earlier, _setup = _setup, setup
        # As a finalizer, it runs at exit after those of the traces that are still open.
        weakref.finalize(setup, _close, setup.outboxes)
        _flush_when_a_worker_ends()
    if earlier:
        _close(earlier.outboxes)
        setup.dropped_earlier = earlier.dropped_earlier + sum(o.dropped for o in earlier.outboxes)


def flush() -> None:
    """Wait, for up to 3 s a sink, until the finished requests have been written."""
    for outbox in _setup.outboxes if _setup else ():
        outbox.flush()


def dropped_records() -> int:
    """How often this process failed to get a record to a sink."""
    return _setup.dropped_earlier + sum(each.dropped for each in _setup.outboxes) if _setup else 0


def send(pending: Pending) -> None:
    for outbox in _current().outboxes:
        outbox.put(pending)


def write_now_if_expendable() -> None:
    """A daemon process, such as a Pool's worker, is killed as soon as its result is in."""
    processes = sys.modules.get("multiprocessing.process")
    if processes and processes.current_process().daemon and (outbox := _current().file_outbox):
        outbox.flush()


def is_behind() -> bool:
    return any(outbox.waiting > _BEHIND_RECORDS for outbox in _current().outboxes)


def keeps_prompts() -> bool:
    return _current().keeps_prompts


def trace_parent() -> str | None:
    read = _current().trace_parent
    return read() if read else None


def _current() -> _Setup:
    while _setup is None:
        with _configuring:
            if _setup is None:
                configure(os.environ.get("TTFT_RECORDS") or DEFAULT_PATH)
    return _setup


def _of_records(sink: Callable[[Record], object]) -> Callable[[list[Line]], object]:
    return lambda lines: [sink(line) for line in lines if isinstance(line, Record)]


def _outbox(name: str, sink: Callable[[list[Line]], object]) -> Outbox[Pending]:
    def build_and_send(pendings: Sequence[Pending]) -> None:
        sink([pending() for pending in pendings])

    def warn(error: Exception) -> None:
        logging.getLogger("ttft").warning("Records for %s are being dropped: %s", name, error)

    return Outbox(build_and_send, warn)


def _close(outboxes: list[Outbox[Pending]]) -> None:
    for outbox in outboxes:
        outbox.close()


def _after_fork() -> None:
    for outbox in _setup.outboxes if _setup else ():
        outbox.restart()
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(flush, lambda _: _flush_when_a_worker_ends())


def _flush_when_a_worker_ends() -> None:
    """A child of `multiprocessing` runs no exit handlers but that module's own."""
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, flush, exitpriority=0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
