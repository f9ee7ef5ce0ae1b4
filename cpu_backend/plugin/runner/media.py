"""What vLLM's step leaves to us for models that take images or sound."""

from typing import Any

import torch
from vllm.multimodal.encoder_budget import MultiModalBudget

from cpu_backend.kernels import native


def fill_positions(
    state: Any,
    seats: torch.Tensor,
    query_starts: torch.Tensor,
    prompt_lengths: torch.Tensor,
    computed: torch.Tensor,
) -> None:
    """The positions of a batch in several dimensions (M-RoPE), for vLLM's RopeState.

    The model worked out those of the prompt. Later tokens count on from its largest.
    """
    target, starts = state.positions.numpy(), query_starts.tolist()
    for row, seat in enumerate(seats.tolist()):
        first, start, stop = int(computed[seat]), starts[row], starts[row + 1]
        known = min(max(int(prompt_lengths[seat]) - first, 0), stop - start)
        target[:, start : start + known] = state.read_prefill_positions(seat, first + known)[
            :, first:
        ].numpy()
        offset = first - start + int(state.prefill_delta[seat])
        target[:, start + known : stop] = range(start + known + offset, stop + offset)


def try_encoder(runner: Any) -> None:
    """Take one item through the encoder, so that one we cannot run fails at start-up.

    Our kernels are left out, since the largest item would take minutes.
    """
    if runner.encoder_cache is None or runner.model_config.multimodal_config.skip_mm_profiling:
        return
    budget = MultiModalBudget(runner.vllm_config, runner.mm_registry, enable_cache=False)
    if items := budget.get_dummy_encoder_profile_inputs(max_items_per_batch=1):
        with native.diverted(lambda op: None):
            runner.model_state.encoder_runner.execute_mm_encoder(items)
