"""A model's chat template, as Hugging Face would run it, in a sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str, bos_token: str, eos_token: str) -> jinja2.Template:
    """Raises jinja2.TemplateError."""
    environment = ImmutableSandboxedEnvironment(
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
