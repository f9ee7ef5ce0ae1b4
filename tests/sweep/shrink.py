"""Makes a configuration small, and keeps its head size, layer pattern, tied head and rope."""

import copy
import inspect

from transformers import PreTrainedConfig

from tests.sweep.published import PUBLISHED

VOCABULARY = 512
_MOST_LAYERS = 8
_DEPTHS = ("num_hidden_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
_HEADS = ("num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads")
_TEXT_WIDTHS = ("out_hidden_size", "output_dim", "text_hidden_size", "projector_output_dim")
_LIMITS = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "sliding_window": 40,
    "local_attention": 40,
    "attention_chunk_size": 64,
    "num_experts_per_tok": 2,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_chunk_size": 16,
    "chunk_size": 16,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("moe_k", "moe_topk", "top_k_experts"), 2),
}


def shrink(kind, overrides, text_width=None):
    """`overrides` may hold a dictionary for each part. `text_width` is given for a tower."""
    return kind(**_settings(kind(), overrides, text_width))


def _settings(default, overrides, text_width):
    fields = inspect.signature(type(default).__init__).parameters
    sizes = _sizes(default, text_width)
    names = {name: default.attribute_map.get(name, name) for name in sizes}
    settings = {own: sizes[name] for name, own in names.items() if own in fields}
    settings = {name: value for name, value in settings.items() if _is_set(default, name)}
    settings |= copy.deepcopy(PUBLISHED.get(default.model_type, {}))
    for name, value in overrides.items():
        is_part = name in default.sub_configs and isinstance(value, dict)
        settings[name] = settings.get(name, {}) | value if is_part else value
    # The text comes first, since the towers end in its width.
    for name in sorted(default.sub_configs, key=lambda name: "text" not in name):
        own, part = settings.get(name, {}), getattr(default, name, None)
        if isinstance(own, PreTrainedConfig):
            own, part = {}, own
        if own is None or part is None:
            continue
        is_text = part is default.get_text_config() or name == "text_config"
        settings[name] = shrink_like(part, own, None if is_text else text_width or 64)
        if is_text:
            text_width = getattr(settings[name], "hidden_size", None)
    return settings


def shrink_like(part, overrides, text_width):
    return type(part)(**_settings(part, overrides, text_width))


def _is_set(default, name):
    return vars(default).get(name) is not None or name in ("head_dim", "num_key_value_heads")


def _sizes(default, text_width):
    values = vars(default) | {k: vars(default).get(v) for k, v in default.attribute_map.items()}
    sizes = {
        name: min(values[name], most)
        for name, most in _LIMITS.items()
        if type(values.get(name)) is int
    }
    for name, value in values.items():
        if type(value) is not int:
            continue
        if any(word in name for word in ("intermediate", "ffn", "n_inner", "hidden_dim")):
            sizes[name] = min(value, 64 if "moe" in name or "expert" in name else 192)
        elif name in _TEXT_WIDTHS and text_width:
            sizes[name] = text_width
    sizes |= _token_ids(values)
    return sizes | _widths(values, is_tower=text_width is not None) | _layers(values)


def _token_ids(values):
    names = [name for name in values if name.endswith(("token_id", "token_index"))]
    outside = [n for n in names if _is_outside(values[n])]
    return {name: VOCABULARY - 1 - number for number, name in enumerate(outside)}


def _is_outside(ids):
    return isinstance(ids, list | tuple) or (ids or 0) >= VOCABULARY


def _widths(values, is_tower):
    heads = next((values[name] for name in _HEADS if type(values.get(name)) is int), None)
    hidden = values.get("embed_dim") or values.get("hidden_size") or values.get("d_model")
    if not heads or not hidden:
        return {"hidden_size": 128}
    head_size = values.get("head_dim") or hidden // heads
    few, shared = 2 if is_tower else 4, values.get("num_key_value_heads") or heads
    sizes = dict.fromkeys(_HEADS, few) | {"head_dim": head_size}
    sizes["num_key_value_heads"] = few if shared == heads else min(shared, 2)
    width = few * head_size if heads * head_size == hidden else 192
    return sizes | dict.fromkeys(("hidden_size", "embed_dim", "d_model"), width)


def _layers(values):
    """The first layers, up to where each kind has come. Of a long pattern, one of each kind."""
    depth = next((values[name] for name in _DEPTHS if type(values.get(name)) is int), 0)
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth > 3}
    kinds = [repr([each[layer] for each in lists.values()]) for layer in range(depth)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    kept = firsts if firsts and firsts[-1] >= _MOST_LAYERS else range(max([1, *firsts]) + 1)
    cut = {name: [each[layer] for layer in kept] for name, each in lists.items()}
    return dict.fromkeys(_DEPTHS, len(kept)) | cut
