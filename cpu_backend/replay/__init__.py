"""Records a step once, and then runs it natively for any number of tokens."""

from cpu_backend.replay.graph import CustomOps, Unrecordable
from cpu_backend.replay.program import Program, native_share, summary
from cpu_backend.replay.recording import MIN_TOKENS, record

__all__ = [
    "MIN_TOKENS",
    "CustomOps",
    "Program",
    "Unrecordable",
    "native_share",
    "record",
    "summary",
]
