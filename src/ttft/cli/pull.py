from typing import Annotated

import typer

MODEL_HELP = (
    "A GGUF file, or a folder or Hugging Face repository of GGUFs or of Llama or Qwen2 safetensors."
)
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="TYPE",
        help="f16, q8_0 (the default for safetensors), q6_k, q5_k_m, q4_k_m or q4_0.",
    ),
]


def pull(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    quantize: Quantize = None,
) -> None:
    """Fetch and convert a model, and print its GGUF's path."""
    from ttft.extras import require_engine

    require_engine()
    from ttft.engine.weights import pull as pulling

    print(pulling.pull(model, quantize))
