"""What we add to vLLM's server: closed defaults, request limits, probes and metrics."""
