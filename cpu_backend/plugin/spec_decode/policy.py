"""Decides how far to draft. A token is drafted while its chance is worth more than its time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from cpu_backend.plugin.spec_decode.costs import Costs

Drafts = dict[int, list[int]]
"""The drafted tokens of each request, by its req_index."""

# The decay of the moving average of acceptance, for each verified draft.
_DECAY = 0.9
# Its decay in a step without drafts, which returns it to the prior, so that they are tried again.
_IDLE_DECAY = 0.99
_PRIOR_WEIGHT, _PRIOR_CHANCE, _HIGHEST_CHANCE = 0.5, 0.7, 0.97
# A request may stop long before its limit, so catching up must pay within this many tokens.
_HORIZON = 128


class Drafter(Protocol):
    def catch_up_seconds(self, req_index: int) -> float:
        """What must be spent on this request before its first draft."""

    def step_seconds(self, requests: int) -> float: ...

    def extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        """One more token and its confidence, from 0 to 1, for each request that has one."""


@dataclass
class AcceptanceStats:
    """Moving averages of how one request's drafts have fared."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    pending: list[float] = field(default_factory=list)
    """The confidences of the drafts that are being verified."""

    @property
    def usual_chance(self) -> float:
        return (self.accepted + _PRIOR_WEIGHT * _PRIOR_CHANCE) / (self.tried + _PRIOR_WEIGHT)

    def chance(self, confidence: float) -> float:
        kept = (self.accepted + _PRIOR_WEIGHT) / (self.promised + _PRIOR_WEIGHT)
        return min(confidence * kept, _HIGHEST_CHANCE)

    def learn(self, accepted: int) -> None:
        """Drafts after the first rejected one say nothing."""
        if not self.pending:
            self._fade(_IDLE_DECAY)
        for index, confidence in enumerate(self.pending[: accepted + 1]):
            self._fade(_DECAY)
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
    stats: Mapping[int, AcceptanceStats],
    room: Mapping[int, int],
    tokens: int,
    most: int,
) -> Drafts:
    """Up to `most` drafts for each request with `room`, in a step of `tokens` without them."""
    drafts: Drafts = {req_index: [] for req_index in room}
    gain, spent = float(tokens), 0.0

    def repays(req_index: int) -> bool:
        saving = stats[req_index].usual_chance / 2 * costs(tokens) / tokens
        return drafter.catch_up_seconds(req_index) < saving * min(room[req_index], _HORIZON)

    # The chance that all of a request's drafts so far are accepted.
    chances = dict.fromkeys(filter(repays, room), 1.0)
    for depth in range(most):
        rate = gain / (costs(tokens) + spent)
        price = costs.margin(tokens) * rate
        profits = {
            req_index: profit
            for req_index, chance in chances.items()
            if depth < room[req_index]
            and (profit := chance * stats[req_index].usual_chance - price) > 0
        }
        seconds = drafter.step_seconds(len(profits))
        if sum(profits.values()) <= seconds * rate:
            break
        spent += seconds
        earlier, chances = chances, {}
        for req_index, (token, confidence) in drafter.extend(
            {s: drafts[s] for s in profits}
        ).items():
            chance = earlier[req_index] * stats[req_index].chance(confidence)
            if chance > costs.margin(tokens) * rate:
                drafts[req_index].append(token)
                stats[req_index].pending.append(confidence)
                chances[req_index] = chance
                tokens, gain = tokens + 1, gain + chance
            elif seconds and not depth:  # The time is spent, and counts against the next try.
                stats[req_index].pending.append(confidence)
    return drafts
