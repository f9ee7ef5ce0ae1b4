"""What we add to vLLM's server: the default host, the key on every route, and request limits."""
