"""`ttft run`: another program, with a proxy between it and its server."""
