from ttft.engine.api.service import Service  # SHIM

__all__ = ["Service"]
