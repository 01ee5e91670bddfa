"""Find out why a language model is slow to start answering.

The names here, the command line and its files are the stable interface. Sub-packages are internal.
"""

# Not typing's, which is slow to import: until `main` runs, Ctrl-C gives a traceback.
TYPE_CHECKING = False

__all__ = [
    "BudgetError",
    "Evidence",
    "Limits",
    "Progress",
    "Prompt",
    "PromptBudget",
    "RetrievalError",
    "Retrieved",
    "Retriever",
    "Source",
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
    from ttft.sdk.budget import BudgetError, Limits, Prompt, PromptBudget
    from ttft.sdk.evidence import Evidence
    from ttft.sdk.middleware import TraceMiddleware
    from ttft.sdk.retrieval import Progress, RetrievalError, Retrieved, Retriever, Source
    from ttft.sdk.sinks import configure, dropped_records, flush
    from ttft.sdk.tracing import annotate, carry, mark, stage, trace
    from ttft.sdk.transport import instrument
else:
    _MODULES = ("sinks", "tracing", "transport", "middleware", "evidence", "budget", "retrieval")

    def __getattr__(name: str) -> object:
        """Loads on first use, lightest module first, so that unused parts cost nothing."""
        import importlib

        for module in _MODULES if name in __all__ else ():
            if found := getattr(importlib.import_module(f"ttft.sdk.{module}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'ttft' has no attribute {name!r}")
