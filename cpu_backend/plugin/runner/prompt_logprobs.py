"""Log-probabilities of prompts, gathered chunk by chunk in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_backend.kernels import sampling
from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.failures import NOT_FINITE, StepOutput
from cpu_backend.plugin.runner.logprobs import top_count

LOGITS_BYTES = 64 << 20
"""The most logits held at once: 64 rows of the largest vocabularies, enough to be compute-bound."""

Head = Callable[[torch.Tensor], torch.Tensor]
"""Gives the logits of hidden states."""


@dataclass
class _Job:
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


class PromptScorer:
    """Serves `prompt_logprobs` and `prompt_logprob_token_ids`."""

    def __init__(self, states: CPURequestState, batch: Batch, head: Head, normalize: bool) -> None:
        self.jobs: dict[str, _Job] = {}
        self._states = states
        self._batch = batch
        self._head = head
        self._normalize = normalize
        self._rows_at_once = max(1, LOGITS_BYTES // (4 * states.vocab_size))

    def add_request(self, request_id: str, seat: int, params: SamplingParams) -> None:
        states = self._states
        length, start = int(states.prompt_len_np[seat]), params.prompt_logprob_start or 0
        if states.prefill_len_np[seat] > length:
            return  # Resumed after preemption: the scores went out with its first token.
        top = params.prompt_logprobs
        if top is not None:
            top = top_count(top, states.vocab_size)
        # Named scores are indexed by position, so they are whole or absent.
        skips_some = states.num_computed_tokens_np[seat] > start
        named = None if skips_some else params.prompt_logprob_token_ids
        if top is not None or named is not None:
            self.jobs[request_id] = _Job(range(start, length - 1), top, named)

    def remove_request(self, request_id: str) -> None:
        self.jobs.pop(request_id, None)

    @torch.inference_mode()
    def __call__(self, hidden: torch.Tensor, output: StepOutput) -> None:
        """Score the prompt tokens of this step, and add the finished prompts to `output`."""
        for row, request_id in enumerate(self._batch.request_ids):
            if (job := self.jobs.get(request_id)) is None:
                continue
            offset, computed = self._batch.span(row)
            shift = offset - computed.start
            start = max(computed.start, job.positions.start)
            stop = min(computed.stop, job.positions.stop)
            for first in range(start, stop, self._rows_at_once):
                last = min(first + self._rows_at_once, stop)
                logits = self._head(hidden[first + shift : last + shift])
                if not logits.amax().isfinite():
                    output.errors.setdefault(request_id, NOT_FINITE)
                job.score(logits, first, self._batch.known(self._batch.seats[row]), self._normalize)
            if self._batch.ready[row]:
                self.jobs.pop(request_id).deliver(request_id, output)
        output.fail(output.errors)
