"""Kong Gateway. Its headers are described at developer.konghq.com/gateway/traffic-control."""

from ttft.servers.remedy import Advice, Lever
from ttft.servers.server import Server

_LESS_OVERHEAD = Advice(
    "Kong's figure covers its plugins, its DNS lookups and its retries. Turn off the route's "
    "plugins one at a time, and check the service's `retries` and timeouts."
)

KONG = Server(
    name="Kong",
    is_gateway=True,
    headers=("kong/",),
    levers=lambda use: {Lever.LESS_OVERHEAD: [_LESS_OVERHEAD]},
)
