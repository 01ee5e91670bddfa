"""The precisions that can be predicted for. Importing this loads nothing heavy."""

from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    bits: float  # A weight, with its share of the scales.
    is_gguf: bool = False


PRECISIONS = {
    each.name: each
    for each in (
        Precision("bf16", 16),
        Precision("fp16", 16),
        Precision("f16", 16, is_gguf=True),
        Precision("fp8", 8),
        Precision("int8", 8),
        Precision("int4", 4.25),
        Precision("mxfp4", 4.25),  # Of experts only, where there are any.
        Precision("q8_0", 8.5, is_gguf=True),
        Precision("q6_k", 6.57, is_gguf=True),
        Precision("q5_k_m", 5.7, is_gguf=True),
        Precision("q4_k_m", 4.85, is_gguf=True),
        Precision("q4_0", 4.55, is_gguf=True),
    )
}
