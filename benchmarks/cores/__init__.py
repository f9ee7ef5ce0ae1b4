"""How steps of full-width models spread over 16, 64 and 192 virtual threads."""

from benchmarks.cores.measuring import measure
from benchmarks.cores.report import render

__all__ = ["measure", "render"]
