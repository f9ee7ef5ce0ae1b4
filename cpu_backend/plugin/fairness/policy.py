"""The arithmetic of fair steps."""

from collections.abc import Iterable
from dataclasses import dataclass

GAP_SECONDS = 0.2
"""How long a step should take while an answer streams."""
UNSTREAMED_FACTOR = 4
"""Steps are so much longer while the only answers under way will be sent whole."""
LEAST_PROMPT_TOKENS = 32
"""With fewer, a step mostly waits for the weights to stream in."""
SHORT_PROMPT_TOKENS = 64
"""A prompt of this length, which a one-line chat stays under, is not cut for the sake of time."""
WAIT_TO_BLOCK_URGENT = 8
"""From this wait on, an overdue prompt that finds no KV cache lets nobody pass until it has."""
_TILE = 16
# How many steps may pass the oldest prompt over: for shorter ones, and for more urgent ones.
_STEPS_BEHIND_SHORTER, _STEPS_BEHIND_URGENT = 2, 32


@dataclass(frozen=True)
class Prompt:
    id: str
    tokens: int
    """Those that are still to be computed."""
    is_whole: bool = False
    """Whether they must be computed in one step."""


def size_class(tokens: int) -> int:
    """A prompt overtakes only those of a higher class. Each holds four times the last one's."""
    return (((max(tokens, 1) - 1) // SHORT_PROMPT_TOKENS).bit_length() + 1) // 2


def resized(size: int, tokens: int, seconds: float) -> int:
    """The tokens that fit in a gap, after a step of `tokens` took `seconds`.

    A step that was both small and quick says nothing, since fixed costs rule it.
    """
    if tokens < size - _TILE and seconds <= GAP_SECONDS:
        return size
    return round(tokens * GAP_SECONDS / max(seconds, 1e-4))


def prompt_budget(size: int, decode_tokens: int, is_streamed: bool) -> int:
    """Prompts get no less than decodes, or a busy server would hardly admit anyone."""
    factor = 1 if is_streamed else UNSTREAMED_FACTOR
    timed = size * factor // _TILE * _TILE - decode_tokens
    return max(timed, LEAST_PROMPT_TOKENS * factor, decode_tokens)


def wait_after(wait: float, is_for_urgent: bool) -> float:
    """The oldest prompt has been passed over once more. At 1, it is overdue."""
    return wait + 1 / (_STEPS_BEHIND_URGENT if is_for_urgent else _STEPS_BEHIND_SHORTER)


def divide(
    prompts: Iterable[Prompt], budget: int, room: int, overdue: Prompt | None = None
) -> dict[str, int]:
    """Deals out the tokens of a step, in order. An overdue prompt first takes half of them.

    `budget` keeps the step short. The first in order may exceed it, but nothing exceeds `room`.
    """
    shares: dict[str, int] = {}
    if overdue is not None:
        wanted = overdue.tokens if overdue.is_whole else min(overdue.tokens, (budget + 1) // 2)
        shares[overdue.id] = min(wanted, room)
    used = sum(shares.values())
    for place, prompt in enumerate(prompts):
        had = shares.get(prompt.id, 0)
        wanted, left = prompt.tokens - had, min(budget, room) - used
        if place == 0 and (prompt.is_whole or prompt.tokens <= SHORT_PROMPT_TOKENS):
            left = room - used
        if left <= 0 or (prompt.is_whole and wanted > left and shares):
            break
        shares[prompt.id] = had + min(wanted, left)
        used += min(wanted, left)
    return shares
