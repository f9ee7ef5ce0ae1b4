"""Log-probabilities of sampled tokens and their alternatives."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsLists

from cpu_backend.kernels import sampling

_Scored = tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]]
"""The token ids, scores and ranks at one position. Only the first token has a rank."""


@dataclass(frozen=True)
class Report:
    """The alternatives that a request wants scored: the `top` likeliest, or the `named` ones."""

    top: int
    named: list[int]

    @staticmethod
    def of(params: SamplingParams, vocabulary: int) -> "Report | None":
        if params.logprob_token_ids:
            return Report(0, params.logprob_token_ids)
        if params.logprobs is None:
            return None
        return Report(top_count(params.logprobs, vocabulary), [])


def top_count(requested: int, vocabulary: int) -> int:
    """How many alternatives a request gets; -1 asks for all."""
    return vocabulary if requested < 0 else min(requested, vocabulary)


@dataclass(frozen=True)
class RaggedLogprobs:
    """Stands in for vLLM's table, in which every request has the width of the widest."""

    by_row: dict[int, list[_Scored]]

    def gather_requests(self, requests: list[tuple[int, int, int]], outputs: int) -> LogprobsLists:
        """The scheduler names (output, row, positions). The result is flat: see unpack()."""
        positions, sizes = [], [0] * outputs
        for output, row, count in requests:
            own = self.by_row.get(row, [])[:count]
            positions += own
            sizes[output] = sum(len(ids) for ids, _, _ in own)
        columns = [np.concatenate(column) for column in zip(*positions, strict=True)]
        return LogprobsLists(*(columns or np.empty((3, 0))), list(accumulate(sizes, initial=0)))


def unpack(flat: LogprobsLists, output: int) -> LogprobsLists | None:
    """One output's part of what gather_requests() made, as vLLM's table for that output alone."""
    ids, scores, ranks, _ = flat.slice_request(output)
    ranks = ranks[ranks > 0]
    if not len(ranks):
        return None
    return LogprobsLists(ids.reshape(len(ranks), -1), scores.reshape(len(ranks), -1), ranks, [0])


def report_logprobs(
    logits: NDArray[np.float32],
    reports: dict[int, Report],
    tokens: list[int],
    rows: list[int],
    normalize: bool,
) -> RaggedLogprobs:
    """Score the sampled positions that `reports` names, by their index in `tokens` and `rows`.

    `logits` holds those positions alone. Each result lists the sampled token first. Positions with
    the same number of alternatives are scored together.
    """
    groups: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for logits_row, (index, report) in enumerate(reports.items()):
        groups[report.top, len(report.named)][index] = logits_row
    by_row: dict[int, list[_Scored]] = {}
    for (top, named), members in groups.items():
        own = torch.from_numpy(logits if len(groups) == 1 else logits[list(members.values())])
        ids = np.empty((len(members), 1 + top + named), np.int32)
        ids[:, : 1 + named] = [(tokens[index], *reports[index].named) for index in members]
        if top:
            ids[:, 1:] = sampling.top_tokens(own, top).numpy()
        scores, first_ranks = sampling.score_tokens(own, torch.from_numpy(ids), normalize)
        ranks = np.zeros_like(ids)
        ranks[:, 0] = first_ranks.numpy()
        scored: Iterable[_Scored] = zip(ids, scores.numpy(), ranks, strict=True)
        for index, position in zip(members, scored, strict=True):
            by_row.setdefault(rows[index], []).append(position)
    return RaggedLogprobs(by_row)
