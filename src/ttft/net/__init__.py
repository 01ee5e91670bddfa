"""Sockets, HTTP, pools and listeners, for the timing client, the proxy and the engine."""
