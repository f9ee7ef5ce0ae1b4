"""Turns a batch's logits into its next tokens."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import ModelRunnerOutput, SamplingMaskLists
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.utils import raise_if_nan_logits

from cpu_backend.kernels import sampling
from cpu_backend.plugin import compat
from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.edits import Edit, EndThinking, edits_for
from cpu_backend.plugin.runner.logprobs import Report, report_logprobs


@dataclass(frozen=True)
class _Extras:
    """What a request asks for beyond the draw itself."""

    edits: list[Edit]
    report: Report | None
    trace: dict[int, int]
    """Tokens to emit whatever is drawn, by position."""


class Sampler:
    """A batch that needs only temperature, top-k, top-p and min-p costs one native call."""

    def __init__(self, config: VllmConfig, states: CPURequestState, batch: Batch) -> None:
        model = config.model_config
        self._states = states
        self._batch = batch
        self._draw = sampling.Draw(batch.seats_buffer, batch.lengths_buffer)
        self._extras: list[_Extras | None] = [None] * states.max_num_reqs
        self._budgets = CPUThinkingBudgetState(states, config.reasoning_config)
        # The ranks of one replica must draw alike, and replicas must not.
        self._seeds = random.Random(f"{model.seed}/{config.parallel_config.data_parallel_index}")

        self._banned = compat.masked_token_ids(model)
        self._count_nans = envs.VLLM_COMPUTE_NANS_IN_LOGITS
        self._report_support = model.return_sampling_mask
        self._report_processed = model.logprobs_mode.startswith("processed")
        self._normalize = model.logprobs_mode.endswith("logprobs")

    def add_request(self, seat: int, params: SamplingParams) -> None:
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        self._draw.configure(
            seat,
            sampling.Settings(params.temperature, params.top_k, params.top_p, params.min_p, seed),
        )
        prompt_length = int(self._states.prompt_len_np[seat])
        edits = edits_for(params, prompt_length, self._states.vocab_size)
        if self._budgets.add_request(seat, params):
            edits.append(EndThinking(self._budgets, seat))
        report = Report.of(params, self._states.vocab_size)
        trace = dict(enumerate(params.trace_decode_token_ids or (), prompt_length))
        self._extras[seat] = _Extras(edits, report, trace) if edits or report or trace else None

    def __call__(self, logits: torch.Tensor, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        """Sample from one row of logits per request. The logits are overwritten."""
        batch = self._batch
        output = ModelRunnerOutput(req_ids=batch.request_ids)
        if self._count_nans:
            output.num_nans_in_logits = _count_nans(logits, batch.request_ids)
        if self._banned:
            logits.numpy()[:, self._banned] = -np.inf
        if grammar is not None:
            row_of = {request_id: row for row, request_id in enumerate(batch.request_ids)}
            rows = [row_of[request_id] for request_id in grammar.structured_output_request_ids]
            sampling.mask_(logits, rows, torch.from_numpy(grammar.grammar_bitmask))

        extras = {
            row: extra
            for row, seat in enumerate(batch.seats)
            if (extra := self._extras[seat]) and batch.ready[row]
        }
        if extras:
            tokens = self._draw_with_extras(logits, extras, output)
        else:
            tokens = self._draw(logits, write_back=self._report_support)
        if self._report_support:
            output.sampling_masks = _support(logits)

        for seat, token, ready in zip(batch.seats, tokens, batch.ready, strict=True):
            output.sampled_token_ids.append([token] if ready else [])
            if ready:
                batch.append(seat, token)
        return output

    def _draw_with_extras(
        self, logits: torch.Tensor, extras: dict[int, _Extras], output: ModelRunnerOutput
    ) -> list[int]:
        reports = {row: extra.report for row, extra in extras.items() if extra.report}
        values = logits.numpy()
        raw = None if self._report_processed else values[list(reports)]

        # An extreme bias or penalty may overflow; the draw accepts infinities and NaN.
        with np.errstate(all="ignore"):
            for row, extra in extras.items():
                for edit in extra.edits:
                    edit(values[row], self._batch.history(row))
        tokens = self._draw(logits, write_back=self._report_support or self._report_processed)
        for row, extra in extras.items():
            if extra.trace:
                tokens[row] = extra.trace.get(len(self._batch.history(row)), tokens[row])

        if reports:
            reported = torch.from_numpy(values[list(reports)] if raw is None else raw)
            output.logprobs = report_logprobs(reported, reports, tokens, self._normalize)
        return tokens


def _count_nans(logits: torch.Tensor, request_ids: list[str]) -> dict[str, int]:
    counts = dict(zip(request_ids, np.isnan(logits.numpy()).sum(axis=1).tolist(), strict=True))
    if envs.VLLM_RAISE_ON_LOGIT_NANS:
        raise_if_nan_logits(counts)
    return counts


def _support(processed: torch.Tensor) -> SamplingMaskLists:
    """The tokens that each row could have drawn."""
    rows, tokens = np.nonzero(processed.numpy() > -np.inf)
    offsets = np.searchsorted(rows, np.arange(len(processed) + 1))
    return SamplingMaskLists(tokens.astype(np.int32), offsets)
