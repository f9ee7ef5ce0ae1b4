"""The configuration of rotary embeddings: its overrides, and the contexts that it can serve."""
