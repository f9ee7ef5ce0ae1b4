"""The model's steps, recorded once over the runner's static buffers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from cpu_backend import replay
from cpu_backend.plugin.ranks import communicator, sharing
from cpu_backend.plugin.runner.static import Inputs, StaticStep
from cpu_backend.plugin.stored.programs import StoredPrograms

logger = init_logger(f"vllm.{__name__}")

_CUSTOM_OPS = replay.CustomOps(python=("vllm", "vllm_ir"), opaque=communicator.OPAQUE_OPS)

Steps = dict[str, tuple[Callable[[int], Any], int]]
"""The parts of a Recording: each a function of the token count, and the most tokens."""


@dataclass(frozen=True)
class Recording:
    """Each program takes the batch's token count."""

    forward: replay.Program
    """Any batch, to the hidden state of each token."""
    decode: replay.Program | None = None
    """A small batch, straight to the logits of every token."""

    def start_profile(self) -> None:
        for program in filter(None, (self.forward, self.decode)):
            program.start_profile()

    def stop_profile(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for program in filter(None, (self.forward, self.decode)):
            seconds.update(program.stop_profile())
        return seconds


def record_step(step: Callable[[int], Any], max_tokens: int) -> replay.Program:
    return replay.record(step, max_tokens, _CUSTOM_OPS)


def record(runner: Any, stored: StoredPrograms | None) -> Recording | None:
    """Record the runner's model, or log why its steps will run eagerly."""
    try:
        forward = StaticStep(runner, Inputs.of(runner))
    except replay.Unrecordable as reason:
        _warn(reason)
        return None
    steps: Steps = {"forward": (forward, runner.max_num_tokens)}
    if runner.is_plain:
        steps["decode"] = (forward.logits, runner.most_logits)
    static = forward.inputs.tensors() | _model_state_tensors(runner.model_state)
    static |= {f"segment {kind}": each.memory for kind, each in communicator.segments().items()}
    return record_steps(steps, runner.model, static, runner.block_tables.block_sizes, stored)


def record_steps(
    steps: Steps,
    model: torch.nn.Module,
    buffers: dict[str, torch.Tensor],
    block_sizes: list[int],
    stored: StoredPrograms | None,
) -> Recording | None:
    def record_all() -> dict[str, replay.Program]:
        return {name: record_step(*step) for name, step in steps.items()}

    limits = [block_sizes, {name: most for name, (_, most) in steps.items()}]
    longest, _ = steps.get("decode", steps["forward"])
    try:
        if stored is None:
            programs = record_all()
        else:
            programs = stored.recall_or(
                record_all, lambda: longest(2), model, buffers, limits, _agree
            )
    except replay.Unrecordable as reason:
        _warn(reason)
        return None
    recording = Recording(**programs)
    logger.info("Decode step: %s", (recording.decode or recording.forward).summary())
    return recording


def _warn(reason: replay.Unrecordable) -> None:
    logger.warning("Steps run eagerly, which is slower than replaying them: %s", reason)


def _model_state_tensors(state: Any) -> dict[str, torch.Tensor]:
    """Embeddings, positions in several dimensions and encoder lengths, where a model has them."""
    named = state.prepare_dummy_inputs(1, state.max_num_tokens)
    named["encoder_seq_lens"] = getattr(state, "encoder_seq_lens", None)
    return {f"state {name}": t for name, t in named.items() if isinstance(t, torch.Tensor)}


def _agree(found: bool) -> bool:
    """Recording runs collectives, so the ranks of a layer must all record, or none."""
    group = get_tp_group()
    return found if group.world_size == 1 else all(sharing.from_everyone(found, group.cpu_group))
