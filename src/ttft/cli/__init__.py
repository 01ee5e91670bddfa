"""One small file per command: parse, call the library, render."""
