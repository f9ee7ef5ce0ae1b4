"""Several models behind one port. This process imports neither torch nor vLLM."""
