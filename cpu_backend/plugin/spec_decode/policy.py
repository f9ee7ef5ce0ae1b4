"""Decides how far to draft. A token is drafted while its chance is worth more than its time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from cpu_backend.plugin.spec_decode.costs import Costs

Drafts = dict[int, list[int]]
"""The drafted tokens of each request, by its req_index."""
Extend = Callable[[Drafts], Mapping[int, tuple[int, float]]]
"""A step of a drafter: one more token and its confidence, for each request that has one."""

HIGHEST_CHANCE = 0.97
# The decay of the moving average of acceptance, for each draft that was checked.
_DECAY = 0.95
# Its decay in a step without drafts, which returns it to the prior, so that they are tried again.
_IDLE_DECAY = 0.99
_PRIOR_WEIGHT, _PRIOR_CHANCE = 2, 0.75


@dataclass(slots=True)
class Guess:
    """Tokens that may follow a request, each with its drafter's confidence, from 0 to 1."""

    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def add(self, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self.confidences.append(confidence)


@dataclass(slots=True)
class AcceptanceStats:
    """Moving averages of how one drafter's guesses for one request have fared."""

    guess: Guess = field(default_factory=Guess)
    """The latest."""
    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0

    @property
    def usual_chance(self) -> float:
        return (self.accepted + _PRIOR_WEIGHT * _PRIOR_CHANCE) / (self.tried + _PRIOR_WEIGHT)

    def chances(self) -> list[float]:
        """For each token of the guess, that it and all before it are right."""
        kept = (self.accepted + _PRIOR_WEIGHT / 2) / (self.promised + _PRIOR_WEIGHT / 2)
        chance, chances = 1.0, []
        for confidence in self.guess.confidences:
            chance *= min(confidence * kept, HIGHEST_CHANCE)
            chances.append(chance)
        return chances

    def learn(self, sampled: Sequence[int]) -> None:
        """A guess teaches even if it was not worth verifying, but not past its first mistake."""
        if not self.guess.tokens:
            self._fade(_IDLE_DECAY)
            return
        guess, self.guess = self.guess, Guess()
        for token, confidence, real in zip(guess.tokens, guess.confidences, sampled, strict=False):
            self._fade(_DECAY)
            self.tried += 1
            self.accepted += token == real
            self.promised += confidence
            if token != real:
                break

    def _fade(self, share: float) -> None:
        self.tried *= share
        self.accepted *= share
        self.promised *= share


def best_speed_up(chance: float, costs: Costs, requests: int, most: int) -> float:
    """What a drafter would gain for a batch whose drafts all have that chance."""
    best = gain = 1.0
    for depth in range(1, most + 1):
        gain += chance**depth
        speed_up = gain / (costs.of(depth * requests) + depth * costs.drafter_step)
        if speed_up <= best:
            break
        best = speed_up
    return best


def run_drafter(
    extend: Extend,
    costs: Costs,
    stats: Mapping[int, AcceptanceStats],
    room: Mapping[int, int],
    requests: int,
    budget: int,
) -> int:
    """Makes a guess in `stats` for each request with `room`, while it pays. Returns the steps."""
    chances = dict.fromkeys(room, 1.0)
    gain, cost, drafts, steps = float(requests), 1.0, 0, 0
    while True:
        rate = gain / cost
        price = costs.margin(drafts) * rate
        profits = {
            req_index: profit
            for req_index, chance in chances.items()
            if steps < room[req_index]
            and (profit := chance * stats[req_index].usual_chance - price) > 0
        }
        chosen = sorted(profits, key=profits.__getitem__, reverse=True)[: budget - drafts]
        if sum(map(profits.__getitem__, chosen)) <= costs.drafter_step * rate:
            return steps
        cost, steps, chances = cost + costs.drafter_step, steps + 1, {}
        for req_index, draft in extend({each: stats[each].guess.tokens for each in chosen}).items():
            stats[req_index].guess.add(*draft)
            chances[req_index] = stats[req_index].chances()[-1]
            gain, cost, drafts = gain + chances[req_index], cost + costs.margin(drafts), drafts + 1


def choose(
    stats: Mapping[int, AcceptanceStats], costs: Costs, requests: int, spent: float, budget: int
) -> Drafts:
    """The likeliest tokens of the guesses, as many as give the most tokens for their time."""
    candidates = [(chance, key) for key, each in stats.items() for chance in each.chances()]
    candidates.sort(reverse=True)
    gain, cost = float(requests), 1 + spent
    best, best_rate = 0, gain / cost
    for count, (chance, _) in enumerate(candidates[:budget]):
        gain, cost = gain + chance, cost + costs.margin(count)
        if gain / cost > best_rate:
            best, best_rate = count + 1, gain / cost
    drafts: Drafts = {}
    for _, req_index in candidates[:best]:
        own = drafts.setdefault(req_index, [])
        own.append(stats[req_index].guess.tokens[len(own)])
    return drafts
