"""What this machine is and how to use it. Imports neither torch nor vLLM."""
