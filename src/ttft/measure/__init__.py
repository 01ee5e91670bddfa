"""Connections, load runs and the doctor's probes."""
