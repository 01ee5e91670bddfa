from ttft.engine.api.server import serve  # SHIM
from ttft.net.listener import free_address as claim_address

__all__ = ["claim_address", "serve"]
