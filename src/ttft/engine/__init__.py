"""The embedded engine: model files, the llama.cpp runner and the HTTP API."""
