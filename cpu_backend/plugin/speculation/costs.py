"""How long a model's step takes here, by its number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

from cpu_backend.plugin.runner.static import Inputs

_COUNTS, _REPEATS = (1, 4, 16), 3
# Of a token's cost in a full step. Noise must not make a further token look free.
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
        """Of one more token."""
        least = _LEAST_MARGIN * self.seconds[-1] / self.counts[-1]
        return max(self(tokens + 1) - self(tokens), least)


def measure(step: Callable[[int], object], inputs: Inputs, most: int) -> Costs:
    """Times steps of up to `most` tokens that write to no cache."""
    counts = tuple(sorted({min(count, most) for count in _COUNTS}))
    largest = counts[-1]
    # The tokens differ, so that they choose different experts.
    inputs.input_ids[:largest] = inputs.positions[:largest] = torch.arange(largest)
    inputs.slots[:, :largest] = -1
    for table in inputs.block_tables:
        table[0] = 0
    seconds = np.full(len(counts), np.inf)
    for index, count in list(enumerate(counts)) * _REPEATS:
        inputs.query_starts[1] = inputs.seq_lens[0] = count
        started = perf_counter()
        step(count)
        seconds[index] = min(seconds[index], perf_counter() - started)
    return Costs(counts, tuple(np.minimum.accumulate(seconds[::-1])[::-1].tolist()))
