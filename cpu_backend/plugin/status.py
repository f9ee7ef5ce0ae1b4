"""What a rank tells about itself, for the start-up summary, the probes and the metrics."""

from dataclasses import dataclass

from cpu_backend.host.units import format_bytes
from cpu_backend.host.versions import version_of


@dataclass(frozen=True)
class RankStatus:
    """Plain values, since it travels to the HTTP server's process."""

    replica: int
    rank: int
    variant: str
    threads: int
    resident_bytes: int
    planned_bytes: int
    """The most that the process will hold, once its KV cache is full."""
    cpu_seconds: float
    step_mode: str
    """`replayed`, `eager` or `compiled`. Some steps of a replayed model may still run eagerly."""
    steps: dict[str, int]
    """By mode."""
    drafter: str
    drafter_bytes: int
    store: str | None
    """Its folder, or None if it is off."""
    store_hits: dict[str, int]
    """By the kind of entry."""
    store_misses: dict[str, int]
    is_asleep: bool


def summary(status: RankStatus, ranks: int) -> str:
    each = f" in each of {ranks} ranks" if ranks > 1 else ""
    cost = f", in {format_bytes(status.drafter_bytes)}" if status.drafter_bytes else ""
    hits, misses = (sum(counts.values()) for counts in (status.store_hits, status.store_misses))
    store = f"{status.store}, {hits} of {hits + misses} entries found" if status.store else "off"
    return (
        f"cpu-backend {version_of('cpu-backend')}. Variant: {status.variant}. "
        f"Threads: {status.threads}{each}. "
        f"Memory: {format_bytes(status.resident_bytes)} now, and up to "
        f"{format_bytes(status.planned_bytes)}{each}. Steps: {status.step_mode}. "
        f"Drafter: {status.drafter}{cost}. Store: {store}."
    )
