"""Reads a peft adapter's folder into private memory, where later writes cannot reach it."""

import hashlib
import io
import json
from dataclasses import dataclass, fields
from pathlib import Path

import safetensors.torch
import torch
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

MERGE = "Merge it into its model with peft's merge_and_unload(), and serve that."

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
# vLLM applies each of these, or refuses it.
_READ_BY_VLLM = {field.name for field in fields(PEFTHelper)}
# These name the adapter, steer its training, or choose layers, which its tensors show anyway.
_IRRELEVANT = {
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",  # It describes the base layer. A and B are stored alike either way.
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "modules_to_tie",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules_to_tie",
    "target_parameters",
}


class BadAdapter(ValueError):
    """Its message continues the words "The adapter NAME"."""


@dataclass(frozen=True)
class AdapterFiles:
    config: Path
    weights: Path

    @classmethod
    def of(cls, request: LoRARequest) -> "AdapterFiles":
        folder = Path(get_adapter_absolute_path(request.lora_path))
        config = folder / "adapter_config.json"
        if not config.is_file():
            raise LoRAAdapterNotFoundError(request.lora_name, request.lora_path)
        for name in _WEIGHT_FILES:
            if (folder / name).is_file():
                return cls(config, folder / name)
        raise BadAdapter(f"has no {_WEIGHT_FILES[0]} in {folder}. Save it again with peft.")

    def stamp(self) -> tuple[object, ...]:
        """Differs after any write to either file."""
        statuses = (self.config.stat(), self.weights.stat())
        return tuple(
            (s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses
        )

    def read(self) -> "AdapterContents":
        stamp = self.stamp()
        config, weights = self.config.read_bytes(), self.weights.read_bytes()
        if self.stamp() != stamp:
            raise BadAdapter("was being written while it was read. Ask for it again.")
        digest = hashlib.sha256(config)
        digest.update(weights)
        return AdapterContents(self, stamp, digest.hexdigest(), config, weights)


@dataclass(frozen=True)
class AdapterContents:
    files: AdapterFiles
    stamp: tuple[object, ...]
    digest: str
    config: bytes
    weights: bytes

    def settings(self) -> PEFTHelper:
        try:
            settings = dict(json.loads(self.config))
        except (ValueError, TypeError) as error:
            raise _damaged(self.files.config, error) from error
        kind = str(settings.get("peft_type") or "LORA")
        if kind.upper() != "LORA":
            raise BadAdapter(f"is of the kind {kind}, and only LORA is supported. {MERGE}")
        known = _READ_BY_VLLM | _IRRELEVANT
        if unknown := sorted(key for key, value in settings.items() if value and key not in known):
            raise BadAdapter(
                f"sets {', '.join(unknown)} in {self.files.config}, which cpu-backend cannot "
                f"apply. Remove what does not change the adapter's result. Otherwise: {MERGE}"
            )
        return PEFTHelper.from_dict(settings)

    def tensors(self) -> dict[str, torch.Tensor]:
        try:
            if self.files.weights.suffix == ".safetensors":
                return safetensors.torch.load(self.weights)
            saved = torch.load(io.BytesIO(self.weights), map_location="cpu", weights_only=True)
            return {name: tensor.detach().clone() for name, tensor in saved.items()}
        except Exception as error:
            raise _damaged(self.files.weights, error) from error


def _damaged(file: Path, error: Exception) -> BadAdapter:
    return BadAdapter(f"has a damaged file, {file} ({error}). Download or save it again.")
