"""The model runner: one engine step is prepare, run, sample."""
