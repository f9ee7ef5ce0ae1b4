"""The `cpu-backend` command."""
