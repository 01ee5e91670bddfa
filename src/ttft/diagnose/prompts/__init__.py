"""Replaying request bodies to see what a prefix cache makes of them."""
