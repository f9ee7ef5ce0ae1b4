"""What drafts cost, learned from the steps that really run.

The unit is the time of the same step without drafts. Each size of batch and of context has its own
figures, so they hold the cost of attention and of further experts too.
"""

from bisect import bisect_right
from itertools import pairwise

MOST_DRAFTS = 64
"""In one step, for all its requests."""

# From each of these counts to the next, every further draft costs the same.
_KNOTS = (0, 1, 3, 7, 15, 31, MOST_DRAFTS)
# Before anything is measured, reading the weights is taken to cost as much as this many tokens.
_PRIOR_TOKENS = 9
# The shares of a prediction's error that go to the plain step's time, and at least to the margins.
_PLAIN_RATE, _DRIFT_RATE, _LEAST_RATE = 0.3, 0.15, 0.15
# A step that met an interrupt is taken to have been only this much slower than predicted.
_LARGEST_ERROR = 0.4
_LEAST_MARGIN = 0.1
"""As a share of the prior."""
# What is not tried returns to its prior at this rate, so that one bad reading does not last.
_FORGETTING = 0.005
# A step shows only the sum of its margins, so they drift towards their mean at this rate.
_EVENING = 0.03
# Only a plain step tells a slow machine from dear drafts. One runs after at most so many others.
_FIRST_STREAK, _LONGEST_STREAK = 2, 64


class Costs:
    """For one kind of batch."""

    def __init__(self, requests: int, drafter_share: float) -> None:
        """`drafter_share` is the size of a drafter's weights, relative to the model's."""
        self._prior_margin = 1 / (_PRIOR_TOKENS + requests)
        self._margins = [self._prior_margin] * (len(_KNOTS) - 1)
        self._readings = [0] * len(self._margins)
        # Arithmetic shrinks less with the weights' bits than reading does.
        tokens = drafter_share * (_PRIOR_TOKENS + 2 * requests)
        self.drafter_step = self._prior_drafter_step = tokens * self._prior_margin
        self._token_seconds: float | None = None
        self._last_drafts, self._streak, self._longest_streak = 0, 0, _FIRST_STREAK

    @property
    def needs_plain_step(self) -> bool:
        return self._token_seconds is None or self._streak >= self._longest_streak

    def margin(self, drafts: int) -> float:
        """What one more draft adds to a step that has so many."""
        return self._margins[bisect_right(_KNOTS, min(drafts, MOST_DRAFTS - 1)) - 1]

    def of(self, drafts: int) -> float:
        return 1 + sum(map(float.__mul__, self._margins, _counts_by_knot(drafts)))

    def learn_step(self, requests: int, drafts: int, seconds: float) -> None:
        seconds /= _PRIOR_TOKENS + requests  # Batches of one kind still differ in size.
        if self._token_seconds is None:
            self._token_seconds = None if drafts else seconds
            return
        predicted = self.of(drafts) if drafts else 1
        error = min(seconds / self._token_seconds / predicted - 1, _LARGEST_ERROR)
        change = 1 + error * (_DRIFT_RATE if drafts else _PLAIN_RATE)
        self._token_seconds *= change
        if not drafts:
            self._learn_plain_step(change)
            return
        self._last_drafts, self._streak = drafts, self._streak + 1
        # Normalized least mean squares, which moves fast while a margin has had few readings.
        counts = _counts_by_knot(drafts)
        step = error * predicted / sum(count * count for count in counts)
        mean = (predicted - 1) / drafts
        for knot, count in enumerate(counts):
            self._readings[knot] += count > 0
            rate = max(1 / (self._readings[knot] + 1), _LEAST_RATE)
            margin = self._margins[knot] + rate * step * count
            if count:
                margin += _EVENING * (mean - self._margins[knot])
            else:
                margin = _faded(margin, self._prior_margin)
            self._margins[knot] = max(margin, _LEAST_MARGIN * self._prior_margin)

    def _learn_plain_step(self, change: float) -> None:
        if self._streak >= self._longest_streak:
            # The unit has changed, but not the time that the steps before this one took.
            before = self.of(self._last_drafts)
            scale = max((before / change - 1) / (before - 1), 0.5)
            self._margins = [margin * scale for margin in self._margins]
            self.drafter_step /= change
            self._longest_streak = min(2 * self._longest_streak, _LONGEST_STREAK)
        self._margins[0], self._streak = _faded(self._margins[0], self._prior_margin), 0

    def learn_drafter_step(self, requests: int, seconds: float) -> None:
        """With 0 seconds, the drafter has rested."""
        if not seconds or self._token_seconds is None:
            self.drafter_step = _faded(self.drafter_step, self._prior_drafter_step)
            return
        measured = seconds / (_PRIOR_TOKENS + requests) / self._token_seconds
        change = min(measured - self.drafter_step, self.drafter_step)
        self.drafter_step += _PLAIN_RATE * change


class CostTable:
    def __init__(self, drafter_share: float) -> None:
        self._drafter_share = drafter_share
        self._by_kind: dict[tuple[int, int], Costs] = {}

    def of(self, requests: int, context_tokens: int) -> Costs:
        kind = (requests - 1).bit_length(), (context_tokens // 1024).bit_length()
        if kind not in self._by_kind:
            self._by_kind[kind] = Costs(requests, self._drafter_share)
        return self._by_kind[kind]


def _counts_by_knot(drafts: int) -> list[float]:
    return [float(max(min(drafts, stop) - start, 0)) for start, stop in pairwise(_KNOTS)]


def _faded(value: float, prior: float) -> float:
    return min(value, value + _FORGETTING * (prior - value))
