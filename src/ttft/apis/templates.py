"""A model's chat template, as Hugging Face would run it, in a sandbox."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _as_list(value: object) -> list[object]:
    """Such as what the filter `map` gives."""
    if isinstance(value, Iterator):
        return list(value)
    raise TypeError(f"{type(value).__name__} is no JSON")


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_as_list, **options)


def compile_template(source: str, bos_token: str, eos_token: str) -> jinja2.Template:
    """Raises jinja2.TemplateError. A template may change the lists that it is given."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        bos_token=bos_token,
        eos_token=eos_token,
    )
    # `generation` blocks only mark spans for training.
    return environment.from_string(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source))
