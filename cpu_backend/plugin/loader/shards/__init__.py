"""Sharded checkpoints: each rank's own weights, saved whole and checked as they load."""
