"""Turns a batch's logits into its next tokens.

A draw's random numbers depend only on the request's seed and the position. A draft is accepted if
it is the very token drawn, so the output is what it would have been without drafts.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import SamplingMaskLists
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState

from cpu_backend.kernels import sampling
from cpu_backend.plugin.runner import failures
from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.sample.custom_processors import Custom, CustomProcessors
from cpu_backend.plugin.sample.logits_processors import (
    EndThinking,
    Logits,
    LogitsProcessor,
    Tokens,
    processors_for,
)
from cpu_backend.plugin.sample.logprobs import Report, report_logprobs


@dataclass(frozen=True)
class _Extras:
    """What a request asks for beyond the draw itself."""

    processors: list[LogitsProcessor]
    report: Report | None
    trace: dict[int, int]
    """Tokens to emit whatever is drawn, by position."""


class Sampler:
    """A batch that needs only temperature, top-k, top-p and min-p costs one native call."""

    def __init__(self, config: VllmConfig, batch: InputBatch) -> None:
        model, states = config.model_config, batch.states
        self._states = states
        self._batch = batch
        self._masks_each = 1 + config.num_speculative_tokens
        buffers = torch.zeros(2, states.max_num_reqs * self._masks_each, dtype=torch.int32)
        self._draw = sampling.Draw(*buffers)
        self._req_indices, self._lengths = (buffer.numpy().data for buffer in buffers)
        self._extras: list[_Extras | None] = [None] * states.max_num_reqs
        self._budgets = CPUThinkingBudgetState(states, config.reasoning_config)
        self._custom = CustomProcessors(config, batch)

        self._banned = model.masked_token_ids
        self._count_nans = envs.VLLM_COMPUTE_NANS_IN_LOGITS
        self._report_support = model.return_sampling_mask
        self._report_processed = model.logprobs_mode.startswith("processed")
        self._normalize = model.logprobs_mode.endswith("logprobs")

    def add_request(self, req_index: int, params: SamplingParams) -> None:
        seed = params.seed  # The scheduler draws one for a request that has none.
        self._draw.configure(
            req_index,
            sampling.Settings(params.temperature, params.top_k, params.top_p, params.min_p, seed),
        )
        prompt_length = int(self._states.prompt_len_np[req_index])
        processors = processors_for(params, prompt_length, self._states.vocab_size)
        processors += self._custom.for_request(req_index, params)
        if self._budgets.add_request(req_index, params):
            processors.append(EndThinking(self._budgets, req_index))
        report = Report.of(params, self._states.vocab_size)
        trace = dict(enumerate(params.trace_decode_token_ids or (), prompt_length))
        has_extras = processors or report or trace
        self._extras[req_index] = _Extras(processors, report, trace) if has_extras else None

    def takes_drafts(self, req_index: int) -> bool:
        """A thinking budget or a custom processor may keep a state that cannot be taken back."""
        extra = self._extras[req_index]
        processors = extra.processors if extra else ()
        return not any(isinstance(each, EndThinking | Custom) for each in processors)

    def draw_drafts(
        self, logits: torch.Tensor, lengths: Mapping[int, int]
    ) -> dict[int, tuple[int, float]]:
        """From a drafter's logits, a token and a confidence for each req_index at that length.

        With the request's own options and random numbers, a draft agrees far more often.
        """
        for row, (req_index, length) in enumerate(lengths.items()):
            if extra := self._extras[req_index]:
                _process(extra, logits.numpy()[row], self._batch.first_tokens(req_index, length))
        drawn = self._draw_at(logits, list(lengths), list(lengths.values()), write_back=False)
        scores, _ = sampling.score_tokens(logits, torch.tensor(drawn, dtype=torch.int32)[:, None])
        return {
            req_index: (token, math.exp(score / 2))
            for req_index, token, (score,) in zip(lengths, drawn, scores.tolist(), strict=True)
            if token >= 0
        }

    def _draw_at(
        self, logits: torch.Tensor, req_indices: list[int], lengths: list[int], write_back: bool
    ) -> list[int]:
        """The token that each request draws from these logits, after so many tokens."""
        for index, req_index in enumerate(req_indices):
            self._req_indices[index], self._lengths[index] = req_index, lengths[index]
        return self._draw(logits, write_back)

    def __call__(
        self, logits: torch.Tensor, grammar: GrammarOutput | None, output: StepOutput
    ) -> None:
        """Sample from one row of logits for each of `logits_indices`. They are overwritten."""
        batch = self._batch
        if self._count_nans:
            output.num_nans_in_logits = _count_nans(logits, batch)
        if self._banned:
            logits.numpy()[:, self._banned] = -np.inf
        if grammar is not None:
            self._follow(grammar, logits)

        extras = {
            index: extra
            for index, row in enumerate(batch.logits_rows)
            if (extra := self._extras[batch.req_indices[row]]) and batch.ready[row]
        }
        if extras:
            tokens = self._draw_with_extras(logits, extras, output)
        else:
            tokens = self._draw_batch(logits, self._report_support)
        if self._report_support:
            output.sampling_masks = _support(logits)
        self._accept(tokens, output)

    def _follow(self, grammar: GrammarOutput, logits: torch.Tensor) -> None:
        batch, masks = self._batch, {}
        for number, request_id in enumerate(grammar.structured_output_request_ids):
            masks[request_id] = itertools.count(number * self._masks_each)
        absent = itertools.repeat(-1)
        numbers = [next(masks.get(batch.req_ids[row], absent)) for row in batch.logits_rows]
        sampling.mask_(logits, numbers, torch.from_numpy(grammar.grammar_bitmask))

    def _draw_batch(self, logits: torch.Tensor, write_back: bool) -> list[int]:
        batch = self._batch
        req_indices = [batch.req_indices[row] for row in batch.logits_rows]
        return self._draw_at(logits, req_indices, batch.logits_lengths, write_back)

    def _accept(self, tokens: list[int], output: StepOutput) -> None:
        """Give each row its tokens, up to the first that differs from its draft."""
        batch, errors = self._batch, {}
        sampled: list[list[int]] = [[] for _ in batch.req_ids]
        going = list(batch.ready)
        for row, length, token in zip(batch.logits_rows, batch.logits_lengths, tokens, strict=True):
            # A chunk that yields no token yet shows just as well that its KV blocks are spoiled.
            if token == sampling.NOT_FINITE and (going[row] or not batch.ready[row]):
                errors[batch.req_ids[row]], going[row] = failures.NOT_FINITE, False
            elif token == sampling.NO_TOKEN and going[row]:
                errors[batch.req_ids[row]], going[row] = failures.NO_TOKEN, False
            elif going[row]:
                going[row] = token == batch.token_at(batch.req_indices[row], length)
                sampled[row].append(token)
                batch.append(batch.req_indices[row], token)
        output.sampled_token_ids = sampled
        if errors:
            output.fail(errors)

    def _draw_with_extras(
        self, logits: torch.Tensor, extras: dict[int, _Extras], output: StepOutput
    ) -> list[int]:
        reports = {index: extra.report for index, extra in extras.items() if extra.report}
        values, batch = logits.numpy(), self._batch
        rows, lengths = batch.logits_rows, batch.logits_lengths
        raw = None if self._report_processed else values[list(reports)]

        for index, extra in extras.items():
            history = batch.first_tokens(batch.req_indices[rows[index]], lengths[index])
            _process(extra, values[index], history)
        tokens = self._draw_batch(logits, self._report_support or self._report_processed)
        for index, extra in extras.items():
            if tokens[index] != sampling.NOT_FINITE:
                tokens[index] = extra.trace.get(lengths[index], tokens[index])

        if reports:
            reported = values[list(reports)] if raw is None else raw
            output.logprobs = report_logprobs(reported, reports, tokens, rows, self._normalize)
        return tokens


def _process(extra: _Extras, logits: Logits, history: Tokens) -> None:
    with np.errstate(all="ignore"):  # An extreme penalty overflows before it is clipped.
        for process in extra.processors:
            process(logits, history)


def _count_nans(logits: torch.Tensor, batch: InputBatch) -> dict[str, int]:
    counts = dict.fromkeys(batch.req_ids, 0)
    for row, count in zip(batch.logits_rows, np.isnan(logits.numpy()).sum(1).tolist(), strict=True):
        counts[batch.req_ids[row]] += count
    return counts


def _support(processed: torch.Tensor) -> SamplingMaskLists:
    """The tokens that each row could have drawn."""
    rows, tokens = np.nonzero(processed.numpy() > -np.inf)
    offsets = np.searchsorted(rows, np.arange(len(processed) + 1))
    return SamplingMaskLists(tokens.astype(np.int32), offsets)
