"""The one diagnosis as each command tells it: of probes, traffic, server metrics or prompts."""
