"""nginx, and OpenResty which is built on it, as a gateway in front of a server."""

from ttft.servers.remedy import Advice, Lever
from ttft.servers.server import Server

_STREAM_THROUGH = Advice(
    "In nginx's location for this server, set `proxy_buffering off;` and "
    "`proxy_http_version 1.1;`.",
    note="If it compresses the stream, another way is to take text/event-stream and "
    "application/x-ndjson out of gzip_types.",
)

NGINX = Server(
    name="nginx",
    is_gateway=True,
    headers=("nginx", "openresty"),
    levers=lambda use: {Lever.STREAM_THROUGH: [_STREAM_THROUGH]},
)
