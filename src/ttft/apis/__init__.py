"""One file for each API: its paths, requests and events. No I/O."""
