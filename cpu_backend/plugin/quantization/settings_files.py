"""Brings a checkpoint's quantization settings into the one place and form that we read."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

from cpu_backend.plugin.quantization import scheme

_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ kept the settings, before config.json had a place for them."""


def settle(config: PreTrainedConfig, read_file: Callable[[str], dict[str, Any] | None]) -> None:
    for part in (config, config.get_text_config()):
        if isinstance(stated := getattr(part, "quantization_config", None), dict):
            part.quantization_config = _in_our_terms(stated)
            return
    for name, method in _FILES.items():
        if stated := read_file(name):
            config.quantization_config = {"quant_method": method} | stated
            return


def _in_our_terms(stated: dict[str, Any]) -> dict[str, Any]:
    method = str(stated.get("quant_method")).lower()
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return stated | {"quant_method": scheme.MXFP4}
    if method.startswith("modelopt") or "modelopt" in str(stated.get("producer")):
        # hf_quant_config.json nests the settings. vLLM would take its advice for the KV cache.
        flat = stated.get("quantization") or stated
        kept = {key: value for key, value in flat.items() if not key.startswith("kv_cache")}
        return kept | {"quant_method": "modelopt"}
    return stated
