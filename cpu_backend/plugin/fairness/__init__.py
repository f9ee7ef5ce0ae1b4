"""Fair steps: which prompts a step reads, and how many of their tokens."""
