"""What the scheduler tells the ranks about the prefix cache on disk."""

from dataclasses import dataclass

Block = tuple[bytes, int]
"""The key under which vLLM caches a block, which ends with its KV cache group, and its number."""


@dataclass(frozen=True)
class Orders:
    """They travel with a step."""

    reused: list[int]
    """Blocks that are about to be overwritten, and must no longer be saved."""
    spoiled: list[bytes]
    """The keys of a request that has failed."""
    to_save: list[list[Block]]
    """After the step. The blocks of each request, from its start on."""
