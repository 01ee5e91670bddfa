"""The APIs that ttft speaks, and how to find one."""

from ttft.apis.api import Api
from ttft.apis.api import api_of_path as api_of_path
from ttft.apis.request import Body

API_NAMES = [api.value for api in Api]


def api_named(name: str) -> Api:
    return Api(name)


def output_limit(body: Body) -> int | None:
    nested = [body.get(name) for name in ("generationConfig", "options")]
    names = (
        "max_completion_tokens",
        "max_tokens",
        "max_output_tokens",
        "maxOutputTokens",
        "num_predict",
    )
    limits = (
        part.get(name) for part in (body, *nested) if isinstance(part, dict) for name in names
    )
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
