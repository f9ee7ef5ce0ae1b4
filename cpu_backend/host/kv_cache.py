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
    adapters: int = 0  # LoRA slots, and the adapters that are loaded
    media: int = 0  # an encoder's peak, and the caches of its inputs and outputs
    drafter: int = 0  # its weights and working memory, and recurrent states after drafts

    @property
    def fixed(self) -> int:
        """All but the KV cache."""
        return self.weights + self.working + self.adapters + self.media + self.drafter


@dataclass(frozen=True)
class CacheRequest:
    """What the user asked for: an exact size with its source, or a share of the memory."""

    size: int | None = None
    source: str = ""
    utilization: float | None = None


@dataclass(frozen=True)
class CacheSize:
    size: int
    reason: str


def least_memory(demand: Demand, cache_request: CacheRequest) -> int:
    """The budget below which `size_cache` refuses."""
    return demand.fixed + (demand.one_request and (cache_request.size or demand.one_request))


def size_cache(memory: Memory, demand: Demand, cache_request: CacheRequest) -> CacheSize:
    """Size the cache within a rank's memory, as that was before its weights were loaded."""
    room = memory.available - demand.fixed
    if room < demand.one_request:
        raise Refusal(
            f"The model does not fit: {_needs(demand)}, but {format_bytes(memory.available)} of "
            f"this rank's {format_bytes(memory.total)} is available. {_cures(demand, room)}"
        )
    if not demand.one_request:
        return CacheSize(0, "this model keeps none")
    if cache_request.size is not None:
        return _exact(cache_request.size, cache_request.source, room, demand)

    if cache_request.utilization is not None:
        share = int(memory.total * cache_request.utilization)
        size = share - demand.fixed
        reason = f"--gpu-memory-utilization {cache_request.utilization:g}"
        if size < demand.one_request:
            raise Refusal(
                f"{reason} allows {format_bytes(share)} of {format_bytes(memory.total)}, but "
                f"{_needs(demand)}. Raise or drop that flag, or lower --max-model-len."
            )
    else:
        # Prefix caching touches every block sooner or later, so the whole size becomes resident.
        size, reason = room // 2, "half of the memory left after the weights"
        if size < demand.one_request:
            size, reason = demand.one_request, "one request of --max-model-len"
    return min(
        CacheSize(size, reason),
        CacheSize(room, "all the memory that is available"),
        CacheSize(demand.all_requests, "all that --max-num-seqs x --max-model-len can use"),
        key=lambda choice: choice.size,
    )


def spares_drafter(memory: Memory, demand: Demand, cache_request: CacheRequest) -> bool:
    """Whether as much again as the drafter takes would be left, beside the least KV cache."""
    budget = memory.available
    if cache_request.size is None and cache_request.utilization is not None:
        budget = min(budget, int(memory.total * cache_request.utilization))
    return least_memory(demand, cache_request) + demand.drafter <= budget


def _exact(size: int, source: str, room: int, demand: Demand) -> CacheSize:
    if size > room:
        raise Refusal(
            f"{source} asks for {format_bytes(size)} of KV cache for each rank, but only "
            f"{format_bytes(room)} is left after {_parts(demand)}. Lower it, or drop it for an "
            "automatic size."
        )
    if size < demand.one_request:
        raise Refusal(
            f"{source} gives the KV cache {format_bytes(size)}, but one full-length request needs "
            f"{format_bytes(demand.one_request)}. Raise it, or lower --max-model-len."
        )
    return CacheSize(size, f"set by {source}")


def _parts(demand: Demand, cache: int = 0) -> str:
    parts = {
        "weights": demand.weights,
        "working memory": demand.working,
        "LoRA adapters": demand.adapters,
        "room for images and sound": demand.media,
        "room for drafts": demand.drafter,
        "KV cache for one full-length request": cache,
    }
    *first, last = (f"{format_bytes(size)} of {name}" for name, size in parts.items() if size)
    return " and ".join(filter(None, (", ".join(first), last)))


def _needs(demand: Demand) -> str:
    total = least_memory(demand, CacheRequest())
    return f"it needs {format_bytes(total)} ({_parts(demand, demand.one_request)})"


def _cures(demand: Demand, room: int) -> str:
    if demand.adapters >= demand.one_request - room:
        return "Lower --max-loras, --max-cpu-loras or --max-lora-rank, or free some memory."
    if demand.media >= demand.one_request - room:
        return (
            "Lower --mm-processor-cache-gb, bound the size of items with --limit-mm-per-prompt, or "
            "serve text alone with --language-model-only."
        )
    if demand.drafter >= demand.one_request - room:
        return "Do without drafts: set CPU_BACKEND_SPECULATION=0, and give no --speculative-config."
    smaller = "--quantization cpu_int8 or cpu_int4, choose a smaller model, or free some memory."
    if room <= 0:
        return f"No --max-model-len is short enough. Use {smaller}"
    return f"Lower --max-model-len (-1 picks the longest that fits), use {smaller}"
