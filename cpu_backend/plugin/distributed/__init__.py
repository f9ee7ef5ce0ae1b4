"""What several ranks need: collectives, their overlap with compute, liveness, and Ray."""
