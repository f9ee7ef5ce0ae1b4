"""LoRA adapters: their files, their checks, and the versions that a rank has loaded."""
