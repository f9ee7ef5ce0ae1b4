"""The model runner: one engine step is prepare, run, sample."""

from cpu_backend.plugin.runner.model_runner import CPUModelRunner

__all__ = ["CPUModelRunner"]
