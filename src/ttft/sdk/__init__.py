"""What applications import, through the names of `ttft` itself."""
