"""Passing real traffic through: recording it, routing it, and a live page."""
