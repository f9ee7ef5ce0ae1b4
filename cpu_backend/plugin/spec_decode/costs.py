"""How long a model's step takes here, by its number of tokens."""

from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from cpu_backend.plugin.runner.model_graph import ModelGraph

_COUNTS, _REPEATS = (1, 4, 16), 3
# A further token costs at least this share of a token in a full step, whatever noise was measured.
_LEAST_MARGIN = 0.25


@dataclass(frozen=True)
class Costs:
    """Seconds at some token counts. Beyond the last, time is in proportion to the tokens."""

    counts: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, tokens: int) -> float:
        if tokens >= self.counts[-1]:
            return self.seconds[-1] * tokens / self.counts[-1]
        return float(np.interp(tokens, self.counts, self.seconds))

    def margin(self, tokens: int) -> float:
        """The seconds that one more token adds."""
        least = _LEAST_MARGIN * self.seconds[-1] / self.counts[-1]
        return max(self(tokens + 1) - self(tokens), least)


def measure(graph: ModelGraph, max_model_len: int) -> Costs:
    """Times steps that give the logits of every token, and write to no cache."""
    buffers, most = graph.buffers, min(graph.max_logits, max_model_len)
    buffers.fill_dummy()
    counts = tuple(sorted({min(count, most) for count in _COUNTS}))
    largest = counts[-1]
    # The tokens differ, so that they choose different experts.
    buffers.input_ids[:largest] = buffers.positions[:largest] = torch.arange(largest)
    seconds = np.full(len(counts), np.inf)
    for index, count in list(enumerate(counts)) * _REPEATS:
        buffers.query_start_loc[1] = buffers.seq_lens[0] = count
        started = perf_counter()
        graph.backbone(count)
        graph.head(range(count))
        seconds[index] = min(seconds[index], perf_counter() - started)
    return Costs(counts, tuple(np.minimum.accumulate(seconds[::-1])[::-1].tolist()))
