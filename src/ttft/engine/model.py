from ttft.engine.backends.llama import load_model as Model  # SHIM

__all__ = ["Model"]
