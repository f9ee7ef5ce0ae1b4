"""Makes an override of the rotary embedding change what it names, and nothing else.

transformers keeps the base and the scaling in one dictionary, `rope_parameters`. An override of
the scaling would replace all of it, and one of `rope_theta` would never reach it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.config import is_rope_parameters_nested, patch_rope_parameters

from cpu_backend.errors import Refusal

Parameters = dict[str, Any]

# The fields of older configs, each with the key of rope_parameters that has replaced it.
_FIELDS = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "rope_local_base_freq": "rope_theta",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "rotary_emb_fraction": "partial_rotary_factor",
}
KEYS = {*_FIELDS, "rope_parameters", "rope_scaling"}
"""The keys of a config that describe its rotary embedding."""

_TYPE_KEYS = ("rope_type", "type")
# These belong to one type of scaling, and go when it does.
_SCALING_KEYS = {
    *("factor", "original_max_position_embeddings", "attention_factor", "alpha"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor", "short_mscale", "long_mscale"),
}


@dataclass(frozen=True)
class _Rope:
    parameters: Any
    fields: Parameters

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "_Rope":
        fields = {key: value for key, value in vars(config).items() if key in _FIELDS}
        return cls(copy.deepcopy(getattr(config, "rope_parameters", None)), fields)


def apply(
    change: Callable[[PreTrainedConfig], PreTrainedConfig], config: PreTrainedConfig
) -> PreTrainedConfig:
    """Returns `change(config)`, with the rope parameters that it did not name put back."""
    before = {path: _Rope.of(part) for path, part in _parts(config)}
    config = change(config)
    parts = {path: part for path, part in _parts(config) if path in before}
    changed = {
        path: (before[path], after)
        for path, part in parts.items()
        if (after := _Rope.of(part)) != before[path]
    }
    text = config.get_text_config()
    if "" in changed:
        # Recipes name the keys at the top, though a multimodal model reads its text config's.
        for path in [path for path, part in parts.items() if part is text and path not in changed]:
            old, new = changed[""]
            stated = (new if new.parameters != old.parameters else before[path]).parameters
            changed[path] = _Rope(before[path].parameters, old.fields), _Rope(stated, new.fields)
    for path, (old, new) in changed.items():
        if old.parameters:
            _update(parts[path], old, new)
        elif parts[path] is text and type(config) is not PreTrainedConfig:
            _standardize(parts[path])  # Not the bare config on which vLLM first tries a function.
    if "" in changed and config is not text and getattr(config, "rope_parameters", None):
        config.rope_parameters = copy.deepcopy(getattr(text, "rope_parameters", None))
    return config


def require_one_base(stored: Mapping[str, Any]) -> None:
    """For the contents of config.json, where `rope_scaling` displaces all of `rope_parameters`."""
    scaling, parameters = stored.get("rope_scaling"), stored.get("rope_parameters")
    if scaling and isinstance(scaling, dict) and isinstance(parameters, dict):
        kept = {*scaling, *stored, *_TYPE_KEYS, *_SCALING_KEYS}
        if lost := sorted(parameters.keys() - kept):
            raise Refusal(
                "This checkpoint's config.json has both rope_scaling and rope_parameters, and the "
                f"first would discard {', '.join(lost)} of the second. Move the keys of "
                "rope_scaling into rope_parameters."
            )
    for part in stored.values():
        if isinstance(part, dict):
            require_one_base(part)


def _parts(config: PreTrainedConfig, path: str = "") -> Iterator[tuple[str, PreTrainedConfig]]:
    yield path, config
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from _parts(value, f"{path}.{name}")


def _update(config: PreTrainedConfig, old: _Rope, new: _Rope) -> None:
    if not isinstance(new.parameters, dict | None):
        raise _malformed(f"{new.parameters!r} is not a dictionary")
    stated = new.parameters or {}
    fields = {k: v for k, v in new.fields.items() if v is not None and v != old.fields.get(k)}
    if is_rope_parameters_nested(old.parameters):
        kinds = old.parameters.keys()
        if stray := [*fields, *(stated.keys() - kinds)]:
            raise Refusal(
                f"This model has rope parameters for each of {' and '.join(kinds)}, so it is not "
                f"clear which the override of {', '.join(sorted(stray))} is for. Name one, as in "
                f'{{"rope_parameters": {{"{min(kinds)}": {{...}}}}}}.'
            )
        config.rope_parameters = {
            kind: _merged(each or {}, stated.get(kind, each) if stated else None)
            if each or stated.get(kind)
            else each
            for kind, each in old.parameters.items()
        }
    else:
        named = {_FIELDS[key]: value for key, value in fields.items()}
        config.rope_parameters = _merged(old.parameters, stated) | named
    _standardize(config)


def _standardize(config: PreTrainedConfig) -> None:
    try:
        patch_rope_parameters(config)
    except (KeyError, TypeError, ValueError) as error:
        raise _malformed(error) from error


def _merged(old: Parameters, stated: Parameters | None) -> Parameters:
    """No parameters at all mean no scaling."""
    stated = stated or {"rope_type": "default"}
    if not isinstance(stated, dict):
        raise _malformed(f"{stated!r} is not a dictionary")
    old_kind = old.get("rope_type") or old.get("type", "default")
    # vLLM merges the overrides of a nested config itself, so either key may hold the old type.
    kinds = [stated[key] for key in _TYPE_KEYS if stated.get(key) not in (None, old.get(key))]
    kind = next(iter(kinds), old_kind)
    kept = {
        key: value for key, value in old.items() if kind == old_kind or key not in _SCALING_KEYS
    }
    given = {
        key: value for key, value in stated.items() if value is not None or key in _SCALING_KEYS
    }
    merged = kept | given | {"rope_type": kind}
    return merged | {"type": kind} if "type" in merged else merged


def _malformed(cause: object) -> Refusal:
    return Refusal(
        f"The override of the rope parameters is malformed: {cause}. Correct --hf-overrides."
    )
