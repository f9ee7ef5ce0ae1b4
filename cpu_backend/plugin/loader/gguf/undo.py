"""Undoes what llama.cpp's converter does to a block's tensors. Each step edits them in place."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
"""By their names in the file, without the block's number."""
Config = dict[str, Any]
Step = Callable[[Tensors, Config], None]


def _each(tensors: Tensors, stem: str) -> Iterator[tuple[str, str]]:
    """The names and endings of a layer's weight and bias."""
    return ((stem + end, end) for end in (".weight", ".bias") if stem + end in tensors)


def _split(tensors: Tensors, whole: str, sizes: dict[str, int], dim: int = 0) -> None:
    for name, end in _each(tensors, whole):
        parts = tensors.pop(name).split(list(sizes.values()), dim)
        tensors.update({part + end: each for part, each in zip(sizes, parts, strict=True)})


def _reshape(tensors: Tensors, name: str, *shape: int) -> None:
    if name in tensors:
        tensors[name] = tensors[name].reshape(shape)


def fused_qkv(tensors: Tensors, config: Config) -> None:
    for name, _ in _each(tensors, "attn_qkv"):
        queries = tensors["attn_output.weight"].shape[1]
        keys = (len(tensors[name]) - queries) // 2
        _split(tensors, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})


def fused_experts(tensors: Tensors, config: Config) -> None:
    for name, _ in _each(tensors, "ffn_gate_up_exps"):
        halves = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), tensors[name].shape[1] // 2)
        _split(tensors, "ffn_gate_up_exps", halves, 1)


def paired_rotation(tensors: Tensors, config: Config) -> None:
    """llama.cpp rotates neighbours, where transformers rotates the two halves of a head."""
    for stem in ("attn_q", "attn_k"):
        for name, _ in _each(tensors, stem):
            rows = torch.arange(len(tensors[name])).view(-1, config["head_dim"] // 2, 2)
            tensors[name] = tensors[name][rows.mT.flatten()]


def added_ones(tensors: Tensors, config: Config) -> None:
    """These models add 1 to their norms' weights as they run, and the file has the sums."""
    for name in tensors:
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            tensors[name] = tensors[name] - 1


def separate_gates(tensors: Tensors, config: Config) -> None:
    for kind in ("", "_shexp", "_exps"):
        if f"ffn_gate{kind}.weight" in tensors:
            parts = [tensors.pop(f"ffn_{part}{kind}.weight") for part in ("gate", "up")]
            tensors[f"ffn_gate_up{kind}.weight"] = torch.cat(parts, -2)


def separate_expert_gates(tensors: Tensors, config: Config) -> None:
    experts = {name: tensors.pop(name) for name in list(tensors) if "_exps." in name}
    separate_gates(experts, config)
    tensors.update(experts)


def separate_pairs(tensors: Tensors, config: Config) -> None:
    """gpt-oss has each gate beside its value, and its stacks are [experts, inputs, outputs]."""
    for name, end in _each(tensors, "ffn_gate_exps"):
        parts = [tensors.pop(name), tensors.pop(f"ffn_up_exps{end}")]
        tensors[f"ffn_pairs_exps{end}"] = torch.stack(parts, 2).flatten(1, 2)
    for name in tensors.keys() & {"ffn_pairs_exps.weight", "ffn_down_exps.weight"}:
        tensors[name] = tensors[name].mT


def squeezed(tensors: Tensors, config: Config) -> None:
    """The quantizer drops leading dimensions of size 1."""
    for name in ("ffn_gate_inp_shexp.weight", "token_types.weight"):
        _reshape(tensors, name, -1, config["hidden_size"])


def state_space(tensors: Tensors, config: Config) -> None:
    if "ssm_a" in tensors:
        for name in ("ssm_a", "ssm_d", "ssm_norm.weight"):
            _reshape(tensors, name, -1)
        tensors["ssm_a"] = tensors["ssm_a"].neg().log()
        tensors["ssm_conv1d.weight"] = tensors["ssm_conv1d.weight"][:, None]


def tiled_value_heads(tensors: Tensors, config: Config) -> None:
    """The file has every key head's first value head, then every second one, and so on."""
    if "ssm_a" not in tensors:
        return
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    _split(tensors, "attn_qkv_gate", {"attn_qkv": keys + heads * size, "attn_gate": heads * size})
    _split(tensors, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    by_head = torch.arange(heads).view(-1, config["linear_num_key_heads"]).T.flatten()
    by_value = (by_head[:, None] * size + torch.arange(size)).flatten()
    after_keys = torch.cat([torch.arange(keys), keys + by_value])
    orders = {"attn_gate.weight": by_value}
    orders |= dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), after_keys)
    orders |= dict.fromkeys(
        ("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), by_head
    )
    for name, order in orders.items():
        tensors[name] = tensors[name][order]
    tensors["ssm_out.weight"] = tensors["ssm_out.weight"][:, by_value]


def absorbed_projections(tensors: Tensors, config: Config) -> None:
    if "attn_k_b.weight" in tensors:
        keys, values = tensors.pop("attn_k_b.weight"), tensors.pop("attn_v_b.weight")
        tensors["attn_kv_b.weight"] = torch.cat([keys.mT, values], 1).flatten(0, 1)
