"""Keeps a reload from putting a checkpoint's weights under another model's configuration."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_config, get_pooling_config

from cpu_backend.errors import Refusal

# These say how a checkpoint was trained or saved, and not what it computes.
_IRRELEVANT = (
    "_commit_hash",
    "_name_or_path",
    "dtype",
    "gradient_checkpointing",
    "initializer_range",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers_version",
    "unsloth_version",
    "use_cache",
)
_IRRELEVANT_ENDINGS = ("dropout", "dropout_prob", "dropout_rate", "layerdrop", "pdrop")


class ServedConfiguration:
    """What the model's files said at the start. The scheduler and the server still go by it."""

    def __init__(self, config: ModelConfig) -> None:
        self._config, self._first = config, config.model
        # A folder may change later. A revision on the hub does not, so it is read only if needed.
        if os.path.isdir(config.hf_config_path or config.model):
            self._settings = self._read(config.model)

    @cached_property
    def _settings(self) -> dict[str, object]:
        return self._read(self._first)

    def require_same(self, path: str | None) -> None:
        """Of the checkpoint at `path`, or else the present one as it is now."""
        path = path or self._config.model
        if _has_only_weights(path) and self._config.runner_type != "pooling":
            return
        served, found = self._settings, self._read(path)
        differences = [
            f"{key} is {found.get(key)!r}, not {served.get(key)!r}"
            for key in sorted(served.keys() | found.keys())
            if found.get(key) != served.get(key)
        ]
        if differences:
            raise Refusal(
                f"The checkpoint in {path} has another configuration than the running model: "
                f"{'; '.join(differences)}. A reload replaces only weights. Give reload_weights a "
                "checkpoint with the same configuration, or start a new engine for this one."
            )

    def _read(self, path: str) -> dict[str, object]:
        config = self._config
        overrides = config.hf_overrides
        flat = {} if callable(overrides) else overrides
        settings = get_config(
            config.hf_config_path or path,
            config.trust_remote_code,
            config._hf_config_revision or config.revision,
            config.code_revision,
            config.config_format,
            hf_overrides_kw={k: v for k, v in flat.items() if not isinstance(v, dict)},
            hf_overrides_fn=overrides if callable(overrides) else None,
            token=config.hf_token,
        ).to_dict()
        if config.runner_type == "pooling":  # vLLM remembers this for each path.
            settings["pooling"] = get_pooling_config.__wrapped__(path, config.revision)
        return dict(_flatten(settings))


def _has_only_weights(path: str) -> bool:
    configurations = (Path(path, name) for name in ("config.json", "params.json"))
    return os.path.isdir(path) and not any(file.exists() for file in configurations)


def _flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if key in _IRRELEVANT or str(key).endswith(_IRRELEVANT_ENDINGS):
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
