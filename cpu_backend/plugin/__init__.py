"""Everything that imports vLLM: platform, worker, runner, attention and layers."""
