"""Diagnosing traffic that was recorded, rather than provoked."""
