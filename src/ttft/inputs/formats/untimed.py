"""Files that people reach for, but that time no request's first token. Each is named as such."""

import re

from ttft.errors import InputError
from ttft.inputs.formats.file import InputFile
from ttft.record.table import Columns

_PROXY = "Point your clients at `ttft proxy {} --out traffic.jsonl`, and give that file."
# How a line near the start of the file looks, and what to say of the file.
_KINDS = {
    r"^.{0,80}(\[GIN\] \d{4}/|time=\S+ level=\w+ source=\w+\.go:)": (
        "is a log of Ollama, which times whole requests and no first token. "
        + _PROXY.format("localhost:11434")
    ),
    r'\A\{\s*"resource_?[mM]etrics"': (
        "holds OTLP metrics, which are summaries. Export traces or logs instead."
    ),
    r"^(# TYPE \S+ (counter|gauge|histogram)|[\w:]+_bucket\{.*\} [\d.e+]+)$": (
        "holds Prometheus metrics, which are summaries. " + _PROXY.format("URL")
    ),
    r"^=+ Serving Benchmark Result =+$": (
        "is a load tester's printed summary. Give the file that `vllm bench serve` writes with "
        "--save-result --save-detailed, or SGLang's bench_serving with --output-details."
    ),
}


def recognises(file: InputFile) -> bool:
    return _what(file) is not None


def read(file: InputFile) -> Columns:
    raise InputError(f"{file.path} {_what(file)}")


def _what(file: InputFile) -> str | None:
    return next((text for mark, text in _KINDS.items() if re.search(mark, file.head, re.M)), None)
