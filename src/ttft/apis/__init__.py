"""Request builders and stream parsers for each API. No I/O."""
