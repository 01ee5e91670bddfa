"""The protocols that can carry a request. Importing this loads nothing heavy."""

from enum import StrEnum


class Transport(StrEnum):
    HTTP1 = "http1"
    HTTP2 = "http2"
    WEBSOCKET = "websocket"
