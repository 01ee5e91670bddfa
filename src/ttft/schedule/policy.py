"""The policies: in which order requests take their share of a step, and where they are sent."""

from enum import StrEnum

# A prompt is overtaken for at most this long, or this many times its own prefill if that is more.
MIN_PATIENCE_S = 10.0
PATIENCE_IN_PREFILLS = 4


class Policy(StrEnum):
    FIRST_TOKEN = "first-token"  # Answers, then prompts by least work left.
    PREFILL_FIRST = "prefill-first"  # Prompts as they came, then answers.
    DECODE_FIRST = "decode-first"  # Answers, then prompts as they came.
    FCFS = "fcfs"  # All as they came.


class Routing(StrEnum):
    FIRST_TOKEN = "first-token"  # To the lowest predicted TTFT.
    ROUND_ROBIN = "round-robin"


def overdue_at_s(arrival_s: float, prefill_ms: float) -> float:
    return arrival_s + max(MIN_PATIENCE_S, PATIENCE_IN_PREFILLS * prefill_ms / 1000)
