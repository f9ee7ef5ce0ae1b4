"""KV blocks on disk."""
