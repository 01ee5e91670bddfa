"""Rewriting requests so that a server repeats less work. No I/O."""
