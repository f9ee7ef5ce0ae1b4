"""Drawing and scoring tokens from float32 logits, one row per request.

No token is drawn from a row with NaN or plus infinity. In scores, the first counts as minus
infinity and the second as the largest float. Equal logits rank by token id. A row's result depends
on nothing but that row.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cpu_backend.kernels import native

NO_TOKEN = -1
"""What is drawn from a row in which every logit is minus infinity."""
NOT_FINITE = -2
"""What is drawn from a row that holds NaN or plus infinity."""


@dataclass(frozen=True)
class Settings:
    """How one request draws. Min-p filters first, then top-k, then top-p on what is left."""

    temperature: float = 1.0
    """0 takes the best token."""
    top_k: int = 0
    """0 or less keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class _Call:
    logits: weakref.ref[torch.Tensor]
    write_back: bool
    program: native.NativeProgram
    tokens: memoryview


class Draw:
    """Draws one token for each row of logits, or NO_TOKEN or NOT_FINITE.

    `req_indices` and `positions` are int32 buffers that the caller refills. A row follows the
    settings of its request, and its random numbers depend only on that seed and its position.
    """

    def __init__(self, req_indices: torch.Tensor, positions: torch.Tensor) -> None:
        tokens = torch.zeros(len(req_indices), dtype=torch.int32)
        shapes = torch.zeros(len(req_indices), 3, dtype=torch.float32)
        integers = torch.zeros(len(req_indices), 2, dtype=torch.int64)
        self._buffers = (tokens, req_indices, positions, shapes, integers)
        self._tokens = tokens.numpy().data
        self._shapes = shapes.numpy()
        self._integers = integers.numpy()
        self._calls: dict[int, _Call] = {}  # By the number of rows.

    def configure(self, req_index: int, settings: Settings) -> None:
        self._shapes[req_index] = (settings.temperature, settings.top_p, settings.min_p)
        signed_seed = (settings.seed + 2**63) % 2**64 - 2**63
        self._integers[req_index] = (min(max(settings.top_k, 0), 2**62), signed_seed)

    def __call__(self, logits: torch.Tensor, write_back: bool = False) -> list[int]:
        """With `write_back`, the logits become those of the distributions drawn from."""
        rows = logits.shape[0]
        call = self._calls.get(rows)
        # A replayed step returns the same tensor for each count, so its call is encoded once.
        if call is None or call.logits() is not logits or call.write_back != write_back:
            op = native.Op("draw_tokens", (logits, *self._buffers), (write_back,))
            program = native.NativeProgram(native.encode(op))
            tokens = self._tokens[:rows]
            call = self._calls[rows] = _Call(weakref.ref(logits), write_back, program, tokens)
        call.program.run()
        return call.tokens.tolist()


def mask_(logits: torch.Tensor, numbers: Sequence[int], masks: torch.Tensor) -> None:
    """Rule out each token whose bit is clear in its row's int32 `masks[number]`; -1 has none."""
    indices = torch.tensor(numbers, dtype=torch.int32)
    native.launch(native.Op("mask_logits", (logits, masks, indices)))


def top_tokens(logits: torch.Tensor, count: int) -> torch.Tensor:
    """The `count` best tokens of each row, best first, as int32."""
    tokens = torch.empty(len(logits), count, dtype=torch.int32)
    native.launch(native.Op("top_tokens", (logits, tokens)))
    return tokens


def score_tokens(
    logits: torch.Tensor, tokens: torch.Tensor, normalize: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities (or logits) of each row's int32 `tokens`, and its first token's rank.

    A negative token is padding and scores minus infinity. A rank counts the tokens that are at
    least as likely.
    """
    scores = torch.empty(tokens.shape, dtype=torch.float32)
    ranks = torch.empty(len(tokens), dtype=torch.int32)
    native.launch(native.Op("score_tokens", (logits, tokens, scores, ranks), (normalize,)))
    return scores, ranks
