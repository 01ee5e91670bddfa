"""The model does not fit the GPU, so every token also passes layers on the CPU."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.servers.remedy import Lever

_ALL_ON_GPU_SHARE = 0.99


def _in_probes(price: Price) -> Iterator[Claim]:
    server, gpu_share = price.seen.server, price.seen.info.server.gpu_share
    if gpu_share is not None and 0 < gpu_share < _ALL_ON_GPU_SHARE:
        text = (
            f"{server.name} keeps {1 - gpu_share:.0%} of the model on the CPU, "
            "which every token must pass."
        )
        advice = "Make the model fit the GPU: a smaller quantisation, or a shorter context."
        yield price.by_alternatives(text, remedies_for(server, Lever.FIT_ON_GPU, own=advice))


CAUSE = Cause("cpu-offload", _in_probes, summary="Part of the model runs on the CPU")
