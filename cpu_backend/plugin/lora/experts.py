"""LoRA on experts: the layer that holds the slots, and the two forms that adapters come in."""

import torch
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights, PackedLoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.model_executor.layers.fused_moe import MoERunner

from cpu_backend.plugin.layers.lora import PunicaWrapperCPU
from cpu_backend.plugin.lora.files import BadAdapter

Pair = tuple[torch.Tensor, torch.Tensor]
"""A [experts, rank, inputs] and B [experts, outputs, rank], which holds the scale."""
_ALIASES = (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))


class ExpertsWithLoRA(FusedMoEWithLoRA):
    """vLLM's slots and their sharding, without its kernels for GPUs."""

    def __init__(self, base_layer: MoERunner) -> None:
        BaseLayerWithLoRA.__init__(self)
        self.base_layer, self.moe_config = base_layer, base_layer.moe_config
        self._shared_experts = base_layer._shared_experts
        parallel = self.moe_config.moe_parallel_config
        self.tp_size, self.tp_rank = parallel.tp_size, parallel.tp_rank
        self.device = torch.device("cpu")
        self.is_gated: bool = self.moe_config.is_act_and_mul
        self._w13_slices = 2 if self.is_gated else 1
        self.n_slices = self.local_num_experts * (self._w13_slices + 1)
        self.interleaves: bool = base_layer.routed_experts.activation.value == "swigluoai"
        """Whether the outputs of the gate and of the up projection alternate."""

    def set_mapping(self, punica_wrapper: PunicaWrapperCPU) -> None:
        self.punica_wrapper = punica_wrapper
        self.base_layer.routed_experts.quant_method.adapters = self._add

    def _add(self, name: str, out: torch.Tensor, x: torch.Tensor, experts: torch.Tensor) -> None:
        stacks = [getattr(self, f"{name}_lora_{letter}_stacked") for letter in "ab"]
        for index, (a, b) in enumerate(zip(*stacks, strict=True)):
            if name == "w13" and self.interleaves:
                own = out.new_zeros((*out.shape[:2], b.shape[2]))
                self.punica_wrapper.add_lora_experts(own, x, experts, a, b)
                out[..., index::2] += own
            else:
                own = out.narrow(2, index * b.shape[2], b.shape[2])
                self.punica_wrapper.add_lora_experts(own, x, experts, a, b)


def regroup(manager: LoRAModelManager, adapter: LoRAModel, name: str) -> None:
    """Bring what an adapter has for the experts of one layer into the form that the slots take.

    It has a pair of matrices for each expert and projection, or peft's pair for a whole stack. What
    it lacks becomes zero.
    """
    layer: ExpertsWithLoRA = manager.modules[name]
    experts, hidden = layer.global_num_experts, layer.hidden_size
    inner = layer.intermediate_size_per_partition * layer.tp_size
    dtype = manager.lora_config.lora_dtype
    gate, down, up = pairs = [
        (
            torch.zeros(experts, adapter.rank, inputs, dtype=dtype),
            torch.zeros(experts, outputs, adapter.rank, dtype=dtype),
        )
        for outputs, inputs in ((inner, hidden), (hidden, inner), (inner, hidden))
    ]
    found = []

    def take(key: str) -> LoRALayerWeights | None:
        if (given := manager._get_lora_layer_weights(adapter, key)) is not None:
            found.append(adapter.loras.pop(given.module_name))
        return given

    # transformers 5 calls the block "mlp" even where checkpoints and vLLM do not, as in Mixtral.
    stacks = {name, f"{name.rsplit('.', 2)[0]}.mlp.experts"}
    for key in sorted(f"{stack}{end}" for stack in stacks for end in ("", ".base_layer")):
        if given := take(key):
            _copy_stack(given, layer, gate, down, up)
    for aliases, (a, b) in zip(_ALIASES, (gate, down, up if layer.is_gated else gate), strict=True):
        for expert in range(experts):
            for given in filter(None, (take(f"{name}.{expert}.{alias}") for alias in aliases)):
                _require_shapes(given, [a[expert].shape, b[expert].shape])
                a[expert], b[expert] = given.lora_a, given.lora_b
    if found:
        a_stacks, b_stacks = map(list, zip(*pairs, strict=True))
        adapter.loras[name] = PackedLoRALayerWeights(
            name, adapter.rank, [None] * 3, a_stacks, b_stacks, scaling=[1] * 3
        )


def _copy_stack(
    given: LoRALayerWeights, layer: ExpertsWithLoRA, gate: Pair, down: Pair, up: Pair
) -> None:
    """Only its shape tells which of the layer's two stacks a pair is for."""
    experts, rank, inner = down[0].shape
    hidden = layer.hidden_size
    is_down = (given.output_dim, given.input_dim) == (hidden, inner)
    targets = [down] if is_down else [gate, up][: 1 + layer.is_gated]
    outputs, inputs = (hidden, inner) if is_down else (inner * len(targets), hidden)
    _require_shapes(given, [(experts * rank, inputs), (outputs, experts * rank)])
    b_stack = given.lora_b.unflatten(1, (rank, experts)).permute(2, 0, 1)
    parts = b_stack.chunk(len(targets), dim=1)
    if layer.interleaves and not is_down:
        parts = (b_stack[:, ::2], b_stack[:, 1::2])
    for (a, b), part in zip(targets, parts, strict=True):
        a.copy_(given.lora_a.unflatten(0, (experts, rank)))
        b.copy_(part)


def _require_shapes(given: LoRALayerWeights, shapes: list[tuple[int, ...]]) -> None:
    found = [list(given.lora_a.shape), list(given.lora_b.shape)]
    needed = [list(shape) for shape in shapes]
    if found != needed:
        raise BadAdapter(
            f"was made for another model: its matrices for {given.module_name} are {found}, and "
            f"this model takes {needed}. Serve the base model that its adapter_config.json names."
        )
