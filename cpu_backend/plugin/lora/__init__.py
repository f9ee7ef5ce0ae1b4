"""LoRA adapters on our kernel. vLLM keeps them in slots, and maps tokens to slots."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from cpu_backend.kernels.adapters import adapt
from cpu_backend.kernels.registration import with_unit_stride

Stacks = Sequence[torch.Tensor]
"""For each slice of a fused layer, a tensor [slots, 1, outputs, inputs]."""


class Adapters(PunicaWrapperBase):
    """Reads its slots from buffers that never move, so one recording serves every mixture."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._token_lora_indices.fill_(-1)
        self._sampler_indices.fill_(-1)
        self._embeddings_indices.zero_()

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        self._update_base_metadata(*args[:3])

    def add_shrink(self, y: Stacks, x: torch.Tensor, stacks: Stacks, scale: float) -> None:
        x = x.flatten(0, -2)
        for out, stack in zip(y, stacks, strict=True):
            adapt(out, x, self._token_lora_indices[: len(x)], stack[:, 0], False, scale)

    def add_expand(
        self,
        y: torch.Tensor,
        x: Stacks,
        stacks: Stacks,
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        y = y.view(-1, y.shape[-1])
        for narrow, stack, width in zip(x, stacks, output_slices, strict=True):
            out = y[:, offset_start : offset_start + width]
            adapt(out, narrow, self._token_lora_indices[: len(y)], stack[:, 0], add_inputs)
            offset_start += width

    def add_lora_embedding(
        self, y: torch.Tensor, x: torch.Tensor, stack: torch.Tensor, **_: Any
    ) -> None:
        self.add_expand(y, [x], [stack], [y.shape[-1]])

    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        shrinking: Stacks,
        expanding: Stacks,
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        narrow = [x.new_empty((len(x), each.shape[2]), dtype=torch.float32) for each in shrinking]
        self.add_shrink(narrow, x, shrinking, scale)
        self.add_expand(y, narrow, expanding, output_slices)

    def add_lora_grouped_linear(
        self, y: torch.Tensor, x: torch.Tensor, shrinking: torch.Tensor, expanding: torch.Tensor
    ) -> None:
        """Each group, which is the second axis of all four tensors, has matrices of its own."""
        slots = self._token_lora_indices[: len(x)]
        narrow = x.new_empty((len(x), shrinking.shape[2]), dtype=torch.float32)
        for group in range(x.shape[1]):
            adapt(narrow, x[:, group], slots, with_unit_stride(shrinking[:, group]), False)
            adapt(y[:, group], narrow, slots, with_unit_stride(expanding[:, group]), True)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        shrinking: torch.Tensor,
        expanding: torch.Tensor,
        scale: float,
        **_: Any,
    ) -> None:
        slots = self._sampler_indices[: len(x)]
        narrow = x.new_empty((len(x), shrinking.shape[2]), dtype=torch.float32)
        adapt(narrow, x, slots, shrinking[:, 0], False, scale)
        adapt(y[:, : expanding.shape[2]], narrow, slots, expanding[:, 0], True)

    def apply_lora_full_linear(
        self, y: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, *bias_and_presence: Any
    ) -> None:
        """A classifier's head, which an adapter may replace whole."""
        own = y.new_empty(y.shape, dtype=torch.float32)
        adapt(own, x, self.sampler_indices, weights[:, 0], False)
        y.copy_(self._select_full_linear_output(y, own, *bias_and_presence))
