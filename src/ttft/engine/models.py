from ttft.engine.weights.pull import QUANTIZATIONS, pull  # SHIM

__all__ = ["QUANTIZATIONS", "pull"]
