from ttft.engine.api.server import claim_address, serve  # SHIM

__all__ = ["claim_address", "serve"]
