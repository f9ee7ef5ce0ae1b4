"""One memory plan for several models."""

from collections.abc import Sequence
from dataclasses import dataclass

from cpu_backend.errors import Refusal
from cpu_backend.host.shares import fill
from cpu_backend.host.units import format_bytes
from cpu_backend.plugin.member import Member


@dataclass(frozen=True)
class Budget:
    available: int
    """For the models, beside the import that they share."""
    shares: dict[str, int]
    """The most that each holds while it is awake."""

    @property
    def all_stay_awake(self) -> bool:
        return sum(self.shares.values()) <= self.available


def divide(members: Sequence[Member], available: int) -> Budget:
    """Each gets the least that it needs. If that leaves memory, they share it equally."""
    available -= max(each.import_bytes for each in members)
    resting = sum(each.resting_bytes for each in members)
    largest = max(members, key=lambda each: each.least_bytes - each.resting_bytes)
    if (needed := resting + largest.least_bytes - largest.resting_bytes) > available:
        raise Refusal(
            f"These models do not fit: {largest.name} needs {format_bytes(largest.least_bytes)}, "
            f"and the others keep {format_bytes(needed - largest.least_bytes)} even asleep, but "
            f"{format_bytes(max(available, 0))} is available. Serve fewer models, or give "
            f"{largest.name} a quantization, a lower max-model-len or a smaller KV cache."
        )
    spare = max(available - sum(each.least_bytes for each in members), 0)
    extras = fill(spare, [each.most_bytes - each.least_bytes for each in members])
    pairs = zip(members, extras, strict=True)
    return Budget(available, {each.name: each.least_bytes + extra for each, extra in pairs})
