"""Find out why a language model is slow to start answering.

The names here, the command line and its files are the stable interface. Sub-packages are internal.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "TraceMiddleware",
    "annotate",
    "carry",
    "configure",
    "dropped_records",
    "flush",
    "instrument",
    "mark",
    "stage",
    "trace",
]

if TYPE_CHECKING:
    from ttft.sdk.middleware import TraceMiddleware
    from ttft.sdk.sinks import configure, dropped_records, flush
    from ttft.sdk.tracing import annotate, carry, mark, stage, trace
    from ttft.sdk.transport import instrument
else:
    # Loaded on first use, so that the command line does not pay for them.
    _MODULES = {
        "TraceMiddleware": "middleware",
        **dict.fromkeys(("configure", "dropped_records", "flush"), "sinks"),
        **dict.fromkeys(("annotate", "carry", "mark", "stage", "trace"), "tracing"),
        "instrument": "transport",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'ttft' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"ttft.sdk.{_MODULES[name]}"), name)
        return globals()[name]
