"""LoRA adapters on our kernel. vLLM keeps them in slots, and the runner maps tokens to slots."""

from collections.abc import Sequence

import torch
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.punica_wrapper.punica_base import PunicaWrapperBase

from cpu_backend.kernels.lora import adapt, adapter_embedding
from cpu_backend.kernels.registration import with_unit_stride

Stacks = Sequence[torch.Tensor]
"""For each slice of a fused layer, a tensor [slots, 1, outputs, inputs]."""


class PunicaWrapperCPU(PunicaWrapperBase):
    """Reads its slots from buffers that never move, so one recording serves every mixture."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.token_slots: torch.Tensor = self._token_lora_indices.fill_(-1)
        self.logits_slots: torch.Tensor = self._sampler_indices.fill_(-1)

    def update_metadata(self, *args: object, **kwargs: object) -> None:
        self._update_base_metadata(*args[:3])

    def add_shrink(self, y: Stacks, x: torch.Tensor, stacks: Stacks, scale: float) -> None:
        x = x.flatten(0, -2)
        for out, stack in zip(y, stacks, strict=True):
            adapt(out, x, self.token_slots[: len(x)], stack, False, scale)

    def add_expand(
        self,
        y: torch.Tensor,
        x: Stacks,
        stacks: Stacks,
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: object,
    ) -> None:
        y = y.view(-1, y.shape[-1])
        for narrow, stack, width in zip(x, stacks, output_slices, strict=True):
            out = y[:, offset_start : offset_start + width]
            adapt(out, narrow, self.token_slots[: len(y)], stack, add_inputs)
            offset_start += width

    def add_lora_embedding(
        self, y: torch.Tensor, x: torch.Tensor, stack: torch.Tensor, **_: object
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
        **_: object,
    ) -> None:
        narrow = [x.new_empty((len(x), each.shape[2]), dtype=torch.float32) for each in shrinking]
        self.add_shrink(narrow, x, shrinking, scale)
        self.add_expand(y, narrow, expanding, output_slices)

    def add_lora_grouped_linear(
        self, y: torch.Tensor, x: torch.Tensor, shrinking: torch.Tensor, expanding: torch.Tensor
    ) -> None:
        """Each group, which is the second axis of all four tensors, has matrices of its own."""
        slots = self.token_slots[: len(x)]
        narrow = x.new_empty((len(x), shrinking.shape[2]), dtype=torch.float32)
        shrinking, expanding = with_unit_stride(shrinking), with_unit_stride(expanding)
        for group in range(x.shape[1]):
            adapt(narrow, x[:, group], slots, shrinking[:, group, None], False)
            adapt(y[:, group], narrow, slots, expanding[:, group, None], True)

    def add_lora_experts(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        experts: torch.Tensor,
        shrinking: torch.Tensor,
        expanding: torch.Tensor,
    ) -> None:
        """`y` and `x` are [tokens, choices, width], and the stacks [slots, experts, ...]."""
        slots = self.token_slots[: len(x)]
        narrow = x.new_empty((len(x), shrinking.shape[2]), dtype=torch.float32)
        for choice, chosen in enumerate(experts.unbind(1)):
            adapt(narrow, x[:, choice], slots, shrinking, False, experts=chosen)
            adapt(y[:, choice], narrow, slots, expanding, True, experts=chosen)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        shrinking: torch.Tensor,
        expanding: torch.Tensor,
        scale: float,
        **_: object,
    ) -> None:
        slots = self.logits_slots[: len(x)]
        narrow = x.new_empty((len(x), shrinking.shape[2]), dtype=torch.float32)
        adapt(narrow, x, slots, shrinking, False, scale)
        adapt(y[:, : expanding.shape[2]], narrow, slots, expanding, True)

    def apply_lora_full_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        weights: torch.Tensor,
        *bias_and_presence: torch.Tensor,
    ) -> None:
        """A classifier's head, which an adapter may replace whole."""
        own = y.new_empty(y.shape, dtype=torch.float32)
        adapt(own, x, self.sampler_indices, weights, False)
        y.copy_(self._select_full_linear_output(y, own, *bias_and_presence))


def embed(layer: VocabParallelEmbeddingWithLoRA, x: torch.Tensor) -> torch.Tensor:
    """The layer's forward(). vLLM's own computes its indices with ops that we cannot replay."""
    tokens, wrapper = x.flatten(), layer.punica_wrapper
    narrow = adapter_embedding(tokens, wrapper.token_slots[: len(tokens)], layer.lora_a_stacked)
    out = layer.base_layer.forward(x)
    wrapper.add_lora_embedding(out, narrow, layer.lora_b_stacked)
    return out
