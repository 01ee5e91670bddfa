from ttft.engine.chat.template import ChatTemplate  # SHIM

__all__ = ["ChatTemplate"]
