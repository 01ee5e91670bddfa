"""How many tokens the engine has room for, unless it is told."""

DEFAULT_CONTEXT_TOKENS = 16_384
AGENT_CONTEXT_TOKENS = 32_768  # A coding agent's first prompt alone may have 17,000.
