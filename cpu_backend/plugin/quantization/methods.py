"""The names of our quantization methods, as vLLM's configuration knows them.

The work is done in loader/packing.py, on the path that also packs unquantized weights.
"""

from typing import Any, ClassVar, Self

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from cpu_backend.errors import Refusal
from cpu_backend.plugin.quantization.scheme import CURE, Scheme, read_scheme


class _Method(QuantizationConfig):
    """Has vLLM build an unquantized model, whose weights our loader then packs."""

    name: ClassVar[str]
    bits: ClassVar[int | None] = None

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(
        self, layer: torch.nn.Module, prefix: str
    ) -> UnquantizedLinearMethod | None:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Int8(_Method):
    name = "cpu_int8"
    bits = 8


class Int4(_Method):
    name = "cpu_int4"
    bits = 4


class Repacked(_Method):
    name = "cpu_repacked"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str:
        """vLLM offers each quantized checkpoint to a plugin's methods before its own."""
        scheme = read_scheme(hf_quant_cfg)
        if weight_bits(user_quant) and scheme.method == "GGUF" and scheme.bits >= 16:
            return str(user_quant)
        if weight_bits(user_quant) and user_quant != scheme.method:
            raise Refusal(
                f"This checkpoint is already quantized, with {scheme.method}, and cpu-backend runs "
                f"it as it is. Remove --quantization {user_quant}, or load the 16- or 32-bit one."
            )
        return scheme.method if scheme.method in _METHODS else cls.name


_METHODS = {method.name: method for method in (Int8, Int4, Repacked)}


def register() -> None:
    for name, method in _METHODS.items():
        register_quantization_config(name)(method)


def require_ours(name: str) -> None:
    if name not in _METHODS:
        raise Refusal(f"cpu-backend has no kernels for {name} quantization. {CURE}")


def weight_bits(name: str | None) -> int | None:
    """The bits a weight that `--quantization name` asks for; None leaves weights as they are."""
    return _METHODS[name].bits if name in _METHODS else None


def checkpoint_scheme(model: ModelConfig) -> Scheme | None:
    """How the checkpoint is quantized, if it is."""
    config = model.model_arch_config.quantization_config
    return read_scheme(config) if config else None
