"""Trying changes to a server or its requests, and keeping those that are proved."""
