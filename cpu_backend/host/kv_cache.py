"""How much memory the KV cache gets, or why the model cannot fit."""

from dataclasses import dataclass

from cpu_backend.errors import Refusal
from cpu_backend.host.machine import Memory
from cpu_backend.host.units import format_bytes


@dataclass(frozen=True)
class Demand:
    """What one rank needs, in bytes."""

    weights: int
    working: int  # activations, logits and scratch at the largest step
    one_request: int  # KV cache of one request at full length: the least that can serve
    all_requests: int  # the most KV cache that running requests can hold
    padding: int = 0  # the most that vLLM adds to `one_request` by grouping unlike layers


@dataclass(frozen=True)
class Wish:
    """What the user asked for: an exact size with its source, or a share of the memory."""

    size: int | None = None
    source: str = ""
    utilization: float | None = None


@dataclass(frozen=True)
class CacheSize:
    size: int
    reason: str


def least_memory(demand: Demand, wish: Wish) -> int:
    """The budget below which `size_cache` refuses."""
    return demand.weights + demand.working + (wish.size or demand.one_request)


def size_cache(memory: Memory, demand: Demand, wish: Wish) -> CacheSize:
    """Size the cache within a rank's memory, as that was before its weights were loaded."""
    room = memory.available - demand.weights - demand.working
    if room < demand.one_request:
        raise Refusal(
            f"The model does not fit: {_needs(demand)}, but {format_bytes(memory.available)} of "
            f"this rank's {format_bytes(memory.total)} is available. {_cures(room)}"
        )
    if wish.size is not None:
        return _exact(wish.size, wish.source, room, demand)

    if wish.utilization is not None:
        share = int(memory.total * wish.utilization)
        size = share - demand.weights - demand.working
        reason = f"--gpu-memory-utilization {wish.utilization:g}"
        if size < demand.one_request:
            raise Refusal(
                f"{reason} allows {format_bytes(share)} of {format_bytes(memory.total)}, but "
                f"{_needs(demand)}. Raise or drop that flag, or lower --max-model-len."
            )
    else:
        # Prefix caching touches every block sooner or later, so the whole size becomes resident.
        size, reason = room // 2, "half of the memory left after the weights"
        if size < demand.one_request + demand.padding:
            size, reason = demand.one_request + demand.padding, "one request of --max-model-len"
    return min(
        CacheSize(size, reason),
        CacheSize(room, "all the memory that is available"),
        CacheSize(demand.all_requests, "all that --max-num-seqs x --max-model-len can use"),
        key=lambda choice: choice.size,
    )


def _exact(size: int, source: str, room: int, demand: Demand) -> CacheSize:
    if size > room:
        raise Refusal(
            f"{source} asks for {format_bytes(size)} of KV cache for each rank, but only "
            f"{format_bytes(room)} is left after {format_bytes(demand.weights)} of weights and "
            f"{format_bytes(demand.working)} of working memory. Lower it, or drop it for an "
            "automatic size."
        )
    if size < demand.one_request:
        raise Refusal(
            f"{source} gives the KV cache {format_bytes(size)}, but one full-length request needs "
            f"{format_bytes(demand.one_request)}. Raise it, or lower --max-model-len."
        )
    return CacheSize(size, f"set by {source}")


def _needs(demand: Demand) -> str:
    return (
        f"it needs {format_bytes(least_memory(demand, Wish()))} ({format_bytes(demand.weights)} "
        f"of weights, {format_bytes(demand.working)} of working memory and "
        f"{format_bytes(demand.one_request)} of KV cache for one full-length request)"
    )


def _cures(room: int) -> str:
    smaller = "--quantization cpu_int8 or cpu_int4, choose a smaller model, or free some memory."
    if room <= 0:
        return f"No --max-model-len is short enough. Use {smaller}"
    return f"Lower --max-model-len (-1 picks the longest that fits), use {smaller}"
