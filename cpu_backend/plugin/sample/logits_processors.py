"""Request options that change a few logits before a token is drawn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.v1.worker.cpu.logits_processors import LogitsContext
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

Logits = NDArray[np.float32]
Tokens = NDArray[np.int64]

LogitsProcessor = Callable[[Logits, Tokens], None]
"""Changes one row of logits in place, given the request's prompt and output so far."""

_FLOAT32 = np.finfo(np.float32)
# Extreme options stop here, since an infinite logit would be taken for a fault of the model.
_LARGEST = 1e38


@dataclass(frozen=True)
class AllowOnly:
    tokens: Tokens

    def __call__(self, logits: Logits, history: Tokens) -> None:
        kept = logits[self.tokens]
        logits.fill(-np.inf)
        logits[self.tokens] = kept


@dataclass(frozen=True)
class Bias:
    tokens: Tokens
    amounts: NDArray[np.float64]

    def __call__(self, logits: Logits, history: Tokens) -> None:
        logits[self.tokens] += self.amounts


@dataclass(frozen=True)
class DelayStop:
    """Bans the stop tokens until the request is long enough, unless a grammar leaves no other."""

    tokens: Tokens
    min_length: int
    has_grammar: bool

    def __call__(self, logits: Logits, history: Tokens) -> None:
        if len(history) >= self.min_length:
            return
        before = logits[self.tokens]
        logits[self.tokens] = -np.inf
        if self.has_grammar and logits.max() == -np.inf:
            logits[self.tokens] = before


@dataclass(frozen=True)
class RepetitionPenalty:
    factor: float

    def __call__(self, logits: Logits, history: Tokens) -> None:
        # Media placeholders may have no logit. An indexed assignment counts a repeat once.
        history = history[history < len(logits)]
        seen = logits[history]
        penalized = np.where(seen > 0, seen / self.factor, seen * self.factor)
        logits[history] = np.where(np.isfinite(seen), penalized.clip(-_LARGEST, _LARGEST), seen)


@dataclass(frozen=True)
class OutputPenalty:
    frequency: float
    presence: float
    prompt_length: int

    def __call__(self, logits: Logits, history: Tokens) -> None:
        tokens, counts = np.unique(history[self.prompt_length :], return_counts=True)
        logits[tokens] -= self.frequency * counts + self.presence


@dataclass(frozen=True)
class BanWords:
    """Bans the last token of each word whose other tokens end the output."""

    words: list[list[int]]
    prompt_length: int

    def __call__(self, logits: Logits, history: Tokens) -> None:
        longest = max(map(len, self.words))
        recent = history[self.prompt_length :][-longest:].tolist()
        for *start, last in self.words:
            if not start or recent[-len(start) :] == start:
                logits[last] = -np.inf


@dataclass(frozen=True)
class EndThinking:
    """Forces the end-of-reasoning marker once the thinking budget is spent."""

    budgets: CPUThinkingBudgetState
    req_index: int

    def __call__(self, logits: Logits, history: Tokens) -> None:
        context = LogitsContext(**row_context(self.req_index, history))
        self.budgets.apply(torch.from_numpy(logits)[None], context)


def row_context(req_index: int, history: Tokens) -> dict[str, object]:
    """The fields of vLLM's LogitsContext, for a batch of one row."""
    req_indices = torch.tensor([req_index])
    return {
        "expanded_idx_mapping": req_indices,
        "idx_mapping": req_indices,
        "idx_mapping_np": req_indices.numpy(),
        "expanded_local_pos": torch.zeros_like(req_indices),
        "input_ids": torch.from_numpy(history[-1:]),
        "pos": torch.tensor([len(history) - 1]),
        "seq_lens_upper_bound_np": np.array([len(history)]),
    }


def processors_for(
    params: SamplingParams, prompt_length: int, vocabulary: int
) -> list[LogitsProcessor]:
    """The processors that a request asks for, in the order in which vLLM applies them."""
    processors: list[LogitsProcessor] = []
    if params.allowed_token_ids:
        processors.append(AllowOnly(_tokens(params.allowed_token_ids)))
    if bias := params.logit_bias:
        processors.append(
            Bias(_tokens(bias), np.fromiter(bias.values(), np.float64).clip(max=_LARGEST))
        )
    if params.min_tokens:
        # Stop tokens and bad words come from the tokenizer, which may know more than the model.
        stops = _tokens(token for token in params.all_stop_token_ids if 0 <= token < vocabulary)
        has_grammar = params.structured_outputs is not None
        processors.append(DelayStop(stops, prompt_length + params.min_tokens, has_grammar))
    if params.repetition_penalty != 1:
        factor = min(max(params.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max))
        processors.append(RepetitionPenalty(factor))
    if params.frequency_penalty or params.presence_penalty:
        processors.append(
            OutputPenalty(params.frequency_penalty, params.presence_penalty, prompt_length)
        )
    if words := [word for word in params.bad_words_token_ids or () if word[-1] < vocabulary]:
        processors.append(BanWords(words, prompt_length))
    return processors


def _tokens(ids: Iterable[int]) -> Tokens:
    return np.fromiter(ids, np.int64)
