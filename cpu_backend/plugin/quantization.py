"""`--quantization cpu_int8` and `cpu_int4`: their names, as vLLM's configuration knows them.

The work is done in layers/packing.py, on the path that also packs unquantized weights.
"""

from typing import Any, ClassVar, Self

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from cpu_backend.errors import Refusal

_CURE = "Load the 16- or 32-bit checkpoint with --quantization cpu_int8 or cpu_int4."


class LoadTimeQuantization(QuantizationConfig):
    name: ClassVar[str]
    bits: ClassVar[int]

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

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> None:
        """vLLM offers every quantized checkpoint to every method; we can read none of them."""
        method = hf_quant_cfg.get("quant_method") or "an unnamed method"
        raise Refusal(
            f"This checkpoint is already quantized, with {method}, and cpu-backend can neither "
            f"run that format nor quantize it again. {_CURE}"
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Int8(LoadTimeQuantization):
    name = "cpu_int8"
    bits = 8


class Int4(LoadTimeQuantization):
    name = "cpu_int4"
    bits = 4


_METHODS = {method.name: method for method in (Int8, Int4)}


def register() -> None:
    for name, method in _METHODS.items():
        register_quantization_config(name)(method)


def require_ours(name: str) -> None:
    if name not in _METHODS:
        raise Refusal(f"cpu-backend has no kernels for {name} quantization. {_CURE}")


def weight_bits(name: str | None) -> int | None:
    """The bits a weight that `--quantization name` asks for; None leaves weights as they are."""
    return None if name is None else _METHODS[name].bits
