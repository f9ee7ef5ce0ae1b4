"""Log-probabilities of sampled tokens and their alternatives."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.outputs import LogprobsLists

from cpu_backend.kernels import sampling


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


def report_logprobs(
    logits: torch.Tensor,
    reports: dict[int, Report],
    tokens: list[int],
    rows: list[int],
    normalize: bool,
) -> LogprobsLists:
    """Score the picks that `reports` names. `logits` holds those alone, `rows` each pick's row.

    Each result lists the sampled token first. vLLM cuts it to the width that its request chose.
    """
    top = max(report.top for report in reports.values())
    width = max(top, *(len(report.named) for report in reports.values()))
    ids = np.zeros((len(reports), 1 + width), np.int32)
    if top:
        ids[:, 1 : 1 + top] = sampling.top_tokens(logits, top).numpy()
    for index, (pick, report) in enumerate(reports.items()):
        ids[index, : 1 + len(report.named)] = (tokens[pick], *report.named)
    scores, ranks = sampling.score_tokens(logits, torch.from_numpy(ids), normalize)
    counts = Counter(rows[pick] for pick in reports)
    starts = list(accumulate((counts[row] for row in range(rows[-1] + 1)), initial=0))
    return LogprobsLists(ids, scores.numpy(), ranks.numpy(), starts)
