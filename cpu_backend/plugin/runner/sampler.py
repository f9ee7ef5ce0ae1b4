"""Turns a batch's logits into its next tokens.

A draw's random numbers depend only on the request's seed and the position. A draft is accepted if
it is the very token drawn, so the output is what it would have been without drafts.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import SamplingMaskLists
from vllm.v1.worker.cpu.sampler import CPUThinkingBudgetState
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_backend.kernels import sampling
from cpu_backend.plugin.runner import failures
from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.edits import Edit, EndThinking, edits_for
from cpu_backend.plugin.runner.failures import StepOutput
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

    def __init__(
        self, config: VllmConfig, states: CPURequestState, batch: Batch, seeds: random.Random
    ) -> None:
        model = config.model_config
        self._states = states
        self._batch = batch
        self._masks_each = 1 + config.num_speculative_tokens
        buffers = torch.zeros(2, states.max_num_reqs * self._masks_each, dtype=torch.int32)
        self._draw = sampling.Draw(*buffers)
        self._seats, self._lengths = (buffer.numpy().data for buffer in buffers)
        self._extras: list[_Extras | None] = [None] * states.max_num_reqs
        self._budgets = CPUThinkingBudgetState(states, config.reasoning_config)
        self._seeds = seeds

        self._banned = model.masked_token_ids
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

    def takes_drafts(self, seat: int) -> bool:
        """A thinking budget keeps a count that cannot be taken back."""
        extra = self._extras[seat]
        return extra is None or not any(isinstance(edit, EndThinking) for edit in extra.edits)

    def draw_at(
        self, logits: torch.Tensor, seats: list[int], lengths: list[int], write_back: bool = False
    ) -> list[int]:
        """The token that each seat's request draws from these logits, after so many tokens."""
        for index, seat in enumerate(seats):
            self._seats[index], self._lengths[index] = seat, lengths[index]
        return self._draw(logits, write_back)

    def __call__(self, logits: torch.Tensor, grammar: GrammarOutput | None) -> StepOutput:
        """Sample from one row of logits per pick. The logits are overwritten."""
        batch = self._batch
        output = StepOutput(req_ids=batch.request_ids)
        if self._count_nans:
            output.num_nans_in_logits = _count_nans(logits, batch)
        if self._banned:
            logits.numpy()[:, self._banned] = -np.inf
        if grammar is not None:
            self._follow(grammar, logits)

        extras = {
            index: extra
            for index, pick in enumerate(batch.picks)
            if (extra := self._extras[batch.seats[pick.row]]) and batch.ready[pick.row]
        }
        if extras:
            tokens = self._draw_with_extras(logits, extras, output)
        else:
            tokens = self._draw_picks(logits, self._report_support)
        if self._report_support:
            output.sampling_masks = _support(logits)
        self._accept(tokens, output)
        return output

    def _follow(self, grammar: GrammarOutput, logits: torch.Tensor) -> None:
        batch, masks = self._batch, {}
        for number, request_id in enumerate(grammar.structured_output_request_ids):
            masks[request_id] = itertools.count(number * self._masks_each)
        absent = itertools.repeat(-1)
        numbers = [next(masks.get(batch.request_ids[pick.row], absent)) for pick in batch.picks]
        sampling.mask_(logits, numbers, torch.from_numpy(grammar.grammar_bitmask))

    def _draw_picks(self, logits: torch.Tensor, write_back: bool) -> list[int]:
        picks, seats = self._batch.picks, self._batch.seats
        lengths = [pick.length for pick in picks]
        return self.draw_at(logits, [seats[pick.row] for pick in picks], lengths, write_back)

    def _accept(self, tokens: list[int], output: StepOutput) -> None:
        """Give each row its tokens, up to the first that differs from its draft."""
        batch, errors = self._batch, {}
        sampled: list[list[int]] = [[] for _ in batch.seats]
        going = list(batch.ready)
        for pick, token in zip(batch.picks, tokens, strict=True):
            # A chunk that yields no token yet shows just as well that its KV blocks are spoiled.
            if token == sampling.NOT_FINITE and (going[pick.row] or not batch.ready[pick.row]):
                errors[batch.request_ids[pick.row]], going[pick.row] = failures.NOT_FINITE, False
            elif token == sampling.NO_TOKEN and going[pick.row]:
                errors[batch.request_ids[pick.row]], going[pick.row] = failures.NO_TOKEN, False
            elif going[pick.row]:
                going[pick.row] = token == batch.draft_after(pick)
                sampled[pick.row].append(token)
                batch.append(batch.seats[pick.row], token)
        output.sampled_token_ids = sampled
        if errors:
            output.fail(errors)

    def _draw_with_extras(
        self, logits: torch.Tensor, extras: dict[int, _Extras], output: StepOutput
    ) -> list[int]:
        reports = {index: extra.report for index, extra in extras.items() if extra.report}
        values, picks = logits.numpy(), self._batch.picks
        raw = None if self._report_processed else values[list(reports)]

        # An extreme penalty overflows before it is clipped.
        with np.errstate(all="ignore"):
            for index, extra in extras.items():
                for edit in extra.edits:
                    edit(values[index], self._batch.context(picks[index]))
        tokens = self._draw_picks(logits, self._report_support or self._report_processed)
        for index, extra in extras.items():
            if tokens[index] != sampling.NOT_FINITE:
                tokens[index] = extra.trace.get(picks[index].length, tokens[index])

        if reports:
            reported = values[list(reports)] if raw is None else raw
            rows = [pick.row for pick in picks]
            output.logprobs = report_logprobs(reported, reports, tokens, rows, self._normalize)
        return tokens


def _count_nans(logits: torch.Tensor, batch: Batch) -> dict[str, int]:
    counts = dict.fromkeys(batch.request_ids, 0)
    for pick, count in zip(batch.picks, np.isnan(logits.numpy()).sum(1).tolist(), strict=True):
        counts[batch.request_ids[pick.row]] += count
    return counts


def _support(processed: torch.Tensor) -> SamplingMaskLists:
    """The tokens that each row could have drawn."""
    rows, tokens = np.nonzero(processed.numpy() > -np.inf)
    offsets = np.searchsorted(rows, np.arange(len(processed) + 1))
    return SamplingMaskLists(tokens.astype(np.int32), offsets)
