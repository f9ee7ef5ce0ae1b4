"""What we change, refuse and plan in vLLM's configuration, before anything is loaded."""
