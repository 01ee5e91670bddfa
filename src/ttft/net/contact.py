"""The first request to an endpoint, which also settles how it wants to be spoken to."""

import time
from dataclasses import replace

from ttft.apis.adapting import adapted
from ttft.apis.known import APIS
from ttft.apis.request import TextPrompt
from ttft.net.client import Client
from ttft.net.detect import Detected
from ttft.net.exchange import Overrun
from ttft.record.record import FailureKind, Record


async def first_contact(
    client: Client, detected: Detected, prompt: TextPrompt, hang_up_after_s: float | None = None
) -> Record:
    """Send one request, adapting to what the server refuses, and trying other APIs if unsure.

    Updates `detected.dialect`. If no API answers, the first refusal is the one returned.
    """
    dialect = detected.dialect
    others = [api for api in APIS if api.is_imitated and api != dialect.api]
    untried = others if detected.api_is_a_guess else []
    first_refusal = None
    while True:
        await client.preconnect(1)
        body = dialect.body(prompt)
        overrun = Overrun(max(prompt.max_tokens, dialect.least_output_tokens), time.monotonic_ns())
        record = await client.stream(
            dialect, body, hang_up_after_s=hang_up_after_s, overrun=overrun
        )
        failure = record.failure
        if suited := adapted(dialect, body, failure):
            dialect = suited
        elif failure and (failure.kind is FailureKind.PATH or "chat template" in failure.message):
            first_refusal = first_refusal or record
            if not untried:
                return first_refusal
            dialect = replace(dialect, api=untried.pop(0))
        else:
            detected.dialect = dialect
            return record
