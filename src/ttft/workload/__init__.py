"""Prompts, and when to send them."""
