"""Tensors that transformers saves otherwise than they were published, and vLLM reads them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from transformers import PreTrainedConfig

from cpu_backend.plugin.quantization.readers import Weights

Renames = dict[str, str | Callable[[re.Match[str]], str]]

_THINKER: Renames = {r"^(?!thinker\.)": "thinker."}
_NAMES: dict[str, Renames] = {
    # Its attention and its MLP are published as two layers.
    "dory": {
        r"layers\.(\d+)\.(self_attn|lambda_1|mlp|lambda_2)\b": lambda found: (
            f"layers.{2 * int(found[1]) + (found[2] in ('mlp', 'lambda_2'))}."
            + {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(found[2], "mixer")
        )
    },
    "gte": {r"^gte\.": "new."},
    "olmo_hybrid": {
        "attention_layer_norm": "input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
    "qwen2_5_omni_thinker": _THINKER,
    "qwen3_omni_moe_thinker": _THINKER,
}
_FLAT_TOWER = {r"^((?:model\.)?vision_tower\.)(?!vision_model\.)": r"\1vision_model."}


def as_published(model: torch.nn.Module, config: PreTrainedConfig, weights: Weights) -> Weights:
    """A published checkpoint passes unchanged."""
    names = dict(_NAMES.get(config.model_type, {}))
    if "vision_model" in getattr(model._modules.get("vision_tower"), "_modules", ()):
        names |= _FLAT_TOWER
    weights = _renamed(weights, names)
    if config.model_type == "olmo_hybrid":
        return _convolutions_cut_by_role(weights, config)
    if config.model_type == "qwen3_vl_moe":
        return _experts_with_inputs_first(weights, config.get_text_config())
    return weights


def _renamed(weights: Weights, names: Renames) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        for pattern, published in names.items():
            name = re.sub(pattern, published, name)
        yield name, tensor


def _convolutions_cut_by_role(
    weights: Weights, config: PreTrainedConfig
) -> Iterator[tuple[str, torch.Tensor]]:
    """transformers cuts a layer's convolution into equal thirds, though its values are wider."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        if not (found := re.fullmatch(r"(.*)([qkv])_conv1d\.weight", name)):
            yield name, tensor
            continue
        layer, parts = found[1], waiting[found[1]]
        parts[found[2]] = tensor
        if len(parts) == 3:
            whole = torch.cat([parts[role] for role in "qkv"])
            for role, part in zip("qkv", whole.tensor_split([keys, 2 * keys]), strict=True):
                yield f"{layer}{role}_conv1d.weight", part.clone()


def _experts_with_inputs_first(
    weights: Weights, config: PreTrainedConfig
) -> Iterator[tuple[str, torch.Tensor]]:
    """Only the shapes tell the two layouts apart, so a model with a square one is left alone."""
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    flipped = {"experts.gate_up_proj": (2 * inner, hidden), "experts.down_proj": (hidden, inner)}
    is_clear = hidden not in (inner, 2 * inner)
    for name, tensor in weights:
        shape = next((shape for end, shape in flipped.items() if name.endswith(end)), None)
        yield name, tensor.mT if is_clear and tensor.shape[1:] == shape else tensor
