"""Which files make up a checkpoint, and what becomes of each tensor in them."""
