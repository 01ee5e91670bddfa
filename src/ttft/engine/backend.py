from ttft.engine.generation import Answerer as Backend  # SHIM

__all__ = ["Backend"]
