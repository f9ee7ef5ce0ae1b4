"""Work outside a step that must succeed on all ranks of a replica, or count as failed on all."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from vllm.distributed import get_pp_group, get_tp_group

from cpu_backend.errors import Refusal

T = TypeVar("T")


def on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every rank calls this, and gets the results of all. If one rank fails, all raise.

    Calls may be nested: a failure that all ranks have heard of passes through the outer ones.
    """
    failure: Any = None
    try:
        outcome: tuple[Any, str | None] = (work(), None)
    except Exception as error:
        if hasattr(error, "known_to_all_ranks"):
            raise
        failure, outcome = error, (None, str(error))
    outcomes = [outcome]
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            dist.all_gather_object(gathered, outcomes, group=group.cpu_group)
            outcomes = [each for rank in gathered for each in rank]
    messages = [message for _, message in outcomes if message is not None]
    if not messages:
        return [result for result, _ in outcomes]
    if failure is None:
        failure = Refusal(messages[0])
    failure.known_to_all_ranks = True
    raise failure
