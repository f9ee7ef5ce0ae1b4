"""Log-probabilities of prompts, gathered chunk by chunk in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.outputs import LogprobsTensors

from cpu_backend.kernels import sampling
from cpu_backend.plugin.runner.failures import NOT_FINITE, StepOutput
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.sample.logprobs import top_count

LOGITS_BYTES = 64 << 20
"""The most logits held at once: 64 rows of the largest vocabularies, enough to be compute-bound."""

Head = Callable[[range], torch.Tensor]
"""Gives the logits of these tokens of the batch."""


@dataclass
class _Prompt:
    """One prompt being scored. The logits at a position score the token after it."""

    positions: range
    top: int | None
    named: NDArray[np.int32] | None
    """Tokens to score at each of `positions`; -1 pads."""
    top_parts: list[LogprobsTensors] = field(default_factory=list)
    named_parts: list[torch.Tensor] = field(default_factory=list)

    def score(
        self, logits: torch.Tensor, first: int, prompt: NDArray[np.int64], normalize: bool
    ) -> None:
        """Take in the logits of consecutive positions from `first` on."""
        if self.top is not None:
            actual = torch.from_numpy(prompt[first + 1 :][: len(logits)]).int()
            ids = torch.cat((actual[:, None], sampling.top_tokens(logits, self.top)), dim=1)
            known = ids.where(ids < logits.shape[1], -1)  # A media placeholder may have no logit.
            scores, ranks = sampling.score_tokens(logits, known, normalize)
            self.top_parts.append(LogprobsTensors(ids, scores, ranks))
        if self.named is not None:
            named = self.named[first - self.positions.start :][: len(logits)]
            ids = torch.tensor(named, dtype=torch.int32)
            self.named_parts.append(sampling.score_tokens(logits, ids, normalize)[0])

    def deliver(self, request_id: str, output: StepOutput) -> None:
        if self.top_parts:
            output.prompt_logprobs_dict[request_id] = LogprobsTensors.cat(self.top_parts)
        if self.named_parts:
            output.prompt_token_id_logprobs_dict[request_id] = torch.cat(self.named_parts)


class PromptLogprobsWorker:
    """Serves `prompt_logprobs` and `prompt_logprob_token_ids`."""

    def __init__(self, config: VllmConfig, batch: InputBatch, head: Head) -> None:
        self.prompts: dict[str, _Prompt] = {}
        self._states = states = batch.states
        self._batch = batch
        self._head = head
        self._normalize = config.model_config.logprobs_mode.endswith("logprobs")
        fitting = max(1, LOGITS_BYTES // (4 * states.vocab_size))
        self._rows_at_once = min(fitting, len(batch.buffers.logits_indices))

    def add_request(self, request_id: str, req_index: int, params: SamplingParams) -> None:
        states = self._states
        length, start = int(states.prompt_len_np[req_index]), params.prompt_logprob_start or 0
        if states.prefill_len_np[req_index] > length:
            return  # Resumed after preemption: the scores went out with its first token.
        top = params.prompt_logprobs
        if top is not None:
            top = top_count(top, states.vocab_size)
        # Named scores are indexed by position, so they are whole or absent.
        skips_some = states.num_computed_tokens_np[req_index] > start
        named = None if skips_some else params.prompt_logprob_token_ids
        if top is not None or named is not None:
            self.prompts[request_id] = _Prompt(range(start, length - 1), top, named)

    def remove_request(self, request_id: str) -> None:
        self.prompts.pop(request_id, None)

    @torch.inference_mode()
    def __call__(self, output: StepOutput) -> None:
        """Score the prompt tokens of this step, and add the finished prompts to `output`."""
        for row, request_id in enumerate(self._batch.req_ids):
            if (prompt := self.prompts.get(request_id)) is None:
                continue
            offset, computed = self._batch.span(row)
            shift = offset - computed.start
            start = max(computed.start, prompt.positions.start)
            stop = min(computed.stop, prompt.positions.stop)
            for first in range(start, stop, self._rows_at_once):
                last = min(first + self._rows_at_once, stop)
                logits = self._head(range(first + shift, last + shift))
                if not logits.amax().isfinite():
                    output.errors.setdefault(request_id, NOT_FINITE)
                tokens = self._batch.known_tokens(self._batch.req_indices[row])
                prompt.score(logits, first, tokens, self._normalize)
            if self._batch.ready[row]:
                self.prompts.pop(request_id).deliver(request_id, output)
        output.fail(output.errors)
