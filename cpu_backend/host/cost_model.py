"""What a step costs in time and memory."""

from dataclasses import dataclass

STEP_SECONDS = 4
# Below this a step waits for the weights to stream in, and no longer for arithmetic.
STEP_MULTIPLE = 64
WHOLE_TEXT_TOKENS = 384
"""For each thread, in a step of texts that are not cut. Its activations then stay in L2."""

FIXED_BYTES = 256 * 2**20
"""The allocator's slack, thread stacks, the tokenizer and compiled grammars."""
# Float32 copies of the logits that penalties, filters and log-probabilities hold at once.
_LOGIT_COPIES = 3
# The residual stream, its normalized form, a block's result and the step's hidden states.
_HIDDEN_COPIES = 4


@dataclass(frozen=True)
class Batch:
    """The scheduler's limits."""

    tokens: int
    requests: int
    request_length: int


def step_tokens(multiply_adds: int, flops: float) -> int:
    """How many prompt tokens `flops` get through in a step of a few seconds."""
    tokens = int(STEP_SECONDS * flops / max(2 * multiply_adds, 1))
    return max(tokens // STEP_MULTIPLE, 1) * STEP_MULTIPLE


def step_bytes(batch: Batch, hidden: int, widest: int, vocabulary: int) -> int:
    """Of the largest step. `widest` is the most values that a product reads and writes a token.

    Activations are float32, and count twice: a recorded step keeps its buffers beside eager ones.
    """
    activations = 2 * batch.tokens * (_HIDDEN_COPIES * hidden + widest)
    logits = _LOGIT_COPIES * batch.requests * vocabulary
    token_ids = batch.requests * batch.request_length
    return 4 * (activations + logits) + 8 * token_ids
