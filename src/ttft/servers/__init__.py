"""One file for each server or provider: how to know it, its settings, cache rules and quirks."""
