"""Serving over HTTP and WebSockets, from one engine or a cluster of them."""
