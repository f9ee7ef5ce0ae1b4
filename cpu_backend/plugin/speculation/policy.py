"""Decides how far to draft. A token is drafted while its chance is worth more than its time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cpu_backend.plugin.speculation.costs import Costs

Drafts = dict[int, list[int]]
"""By seat."""

_MEMORY = 0.9  # What is left of a verdict after the next one.
_RECOVERY = 0.99  # The same, after a step without drafts: so they are tried again now and then.
_PRIOR_WEIGHT, _PRIOR_CHANCE, _HIGHEST_CHANCE = 0.5, 0.7, 0.97
# A request may stop long before its limit, so catching up must pay within this many tokens.
_HORIZON = 128


class Drafter(Protocol):
    def catch_up_seconds(self, seat: int) -> float:
        """What must be spent on this request before its first draft."""

    def step_seconds(self, requests: int) -> float: ...

    def extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        """A further token, and a confidence from 0 to 1, for those that it has one for."""


@dataclass
class Trust:
    """How one request's recent drafts have fared."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    pending: list[float] = field(default_factory=list)
    """The confidences of the drafts that await their verdict."""

    @property
    def usual_chance(self) -> float:
        return (self.accepted + _PRIOR_WEIGHT * _PRIOR_CHANCE) / (self.tried + _PRIOR_WEIGHT)

    def chance(self, confidence: float) -> float:
        kept = (self.accepted + _PRIOR_WEIGHT) / (self.promised + _PRIOR_WEIGHT)
        return min(confidence * kept, _HIGHEST_CHANCE)

    def learn(self, accepted: int) -> None:
        """Drafts after the first rejected one say nothing."""
        if not self.pending:
            self._fade(_RECOVERY)
        for index, confidence in enumerate(self.pending[: accepted + 1]):
            self._fade(_MEMORY)
            self.tried += 1
            self.accepted += index < accepted
            self.promised += confidence
        self.pending = []

    def _fade(self, share: float) -> None:
        self.tried *= share
        self.accepted *= share
        self.promised *= share


def propose(
    drafter: Drafter,
    costs: Costs,
    trusts: Mapping[int, Trust],
    room: Mapping[int, int],
    tokens: int,
    most: int,
) -> Drafts:
    """Up to `most` drafts for each seat that has `room`, for a step of `tokens` without them."""
    drafts: Drafts = {seat: [] for seat in room}
    gain, spent = float(tokens), 0.0

    def repays(seat: int) -> bool:
        saving = trusts[seat].usual_chance / 2 * costs(tokens) / tokens
        return drafter.catch_up_seconds(seat) < saving * min(room[seat], _HORIZON)

    # The chance that all of a request's drafts so far are accepted.
    chances = dict.fromkeys(filter(repays, room), 1.0)
    for depth in range(most):
        rate = gain / (costs(tokens) + spent)
        price = costs.margin(tokens) * rate
        profits = {
            seat: profit
            for seat, chance in chances.items()
            if depth < room[seat] and (profit := chance * trusts[seat].usual_chance - price) > 0
        }
        seconds = drafter.step_seconds(len(profits))
        if sum(profits.values()) <= seconds * rate:
            break
        spent += seconds
        earlier, chances = chances, {}
        for seat, (token, confidence) in drafter.extend({s: drafts[s] for s in profits}).items():
            chance = earlier[seat] * trusts[seat].chance(confidence)
            if chance > costs.margin(tokens) * rate:
                drafts[seat].append(token)
                trusts[seat].pending.append(confidence)
                chances[seat] = chance
                tokens, gain = tokens + 1, gain + chance
            elif seconds and not depth:  # The time is spent, and counts against the next try.
                trusts[seat].pending.append(confidence)
    return drafts
