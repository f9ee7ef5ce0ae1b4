"""What a model costs in memory and time, from its dimensions alone."""

from dataclasses import dataclass

from cpu_backend.host.kv_cache import Demand

STEP_SECONDS = 4
# Below this a step waits for the weights to stream in, and no longer for arithmetic.
STEP_MULTIPLE = 64

# The allocator's slack, thread stacks, the tokenizer and compiled grammars.
_FIXED_WORKING_BYTES = 256 * 2**20
# Float32 copies of the logits that penalties, filters and log-probabilities hold at once.
_LOGIT_COPIES = 4


@dataclass(frozen=True)
class ModelShape:
    """A whole transformer, before it is split among ranks."""

    layers: int
    hidden: int
    intermediate: int  # of one expert, where there are experts
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied_head: bool
    gated: bool
    experts: int = 1
    active_experts: int = 1

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied_head else 2)

    def layer_parameters(self, experts: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (3 if self.gated else 2) * self.intermediate * experts
        return self.layers * self.hidden * (attention + mlp)


@dataclass(frozen=True)
class CacheShape:
    """The KV cache of one rank."""

    block_bytes: int  # one block of one layer
    block_size: int
    full_layers: int
    window_layers: int = 0
    window: int = 0
    request_bytes: int = 0  # whatever its length: recurrent states, and the keys of an encoder


@dataclass(frozen=True)
class Batch:
    """The scheduler's limits."""

    tokens: int
    requests: int
    request_length: int


def step_tokens(model: ModelShape, flops: float) -> int:
    """How many prompt tokens `flops` get through in a step of a few seconds."""
    tokens = int(STEP_SECONDS * flops / max(2 * model.layer_parameters(model.active_experts), 1))
    return max(tokens // STEP_MULTIPLE, 1) * STEP_MULTIPLE


def demand(
    model: ModelShape, cache: CacheShape, batch: Batch, weights: int, elastic: bool = False
) -> Demand:
    """One rank's needs. An `elastic` request length shrinks to whatever cache there is."""

    def blocks(tokens: int) -> int:
        return -(-tokens // cache.block_size)

    full = blocks(batch.request_length)
    # A window seldom starts at a block's edge, and is trimmed only after the step.
    windowed = blocks(min(cache.window + batch.tokens, batch.request_length)) + 1
    layers = cache.full_layers + cache.window_layers
    null_block = layers * cache.block_bytes  # vLLM keeps one block that no request gets
    request = (cache.full_layers * full + cache.window_layers * windowed) * cache.block_bytes
    request += cache.request_bytes
    padding = request + null_block if cache.full_layers and cache.window_layers else 0
    return Demand(
        weights=weights,
        working=_working_bytes(model, batch),
        one_request=2 * null_block + cache.request_bytes if elastic else request + null_block,
        all_requests=batch.requests * request + null_block + padding,
        padding=0 if elastic else padding,
    )


def _working_bytes(model: ModelShape, batch: Batch) -> int:
    """One layer's activations in float32, twice: recorded steps keep buffers beside eager ones."""
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    mlp = 3 * model.intermediate * model.active_experts
    activations = 2 * batch.tokens * (4 * model.hidden + attention + mlp)
    logits = _LOGIT_COPIES * batch.requests * model.vocabulary
    histories = batch.requests * batch.request_length
    return _FIXED_WORKING_BYTES + 4 * (activations + logits + histories)
