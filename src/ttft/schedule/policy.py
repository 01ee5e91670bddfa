"""The scheduling policies. Each is only an order in which requests take their share of a step."""

from enum import StrEnum


class Policy(StrEnum):
    FIRST_TOKEN = "first-token"  # Answers, then prompts by least work left.
    PREFILL_FIRST = "prefill-first"  # Prompts as they came, then answers.
    DECODE_FIRST = "decode-first"  # Answers, then prompts as they came.
    FCFS = "fcfs"  # All as they came.
