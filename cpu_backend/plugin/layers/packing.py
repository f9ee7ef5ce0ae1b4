"""Packs, and if asked quantizes, each weight as soon as the checkpoint has delivered all of it.

The original is freed at once, so loading needs room for the packed model and little more.
"""

import math
from functools import partial, wraps
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import LoadConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload.meta import CopyCounter
from vllm.model_executor.model_loader.weight_utils import enable_tqdm
from vllm.model_executor.models.utils import StageMissingLayer

from cpu_backend.errors import Refusal
from cpu_backend.kernels import coded, linear, pages
from cpu_backend.plugin.layers.experts import PackedExpertsMethod
from cpu_backend.plugin.layers.linear import (
    PackedEmbeddingMethod,
    PackedLinearMethod,
    UnpackedLinearMethod,
)
from cpu_backend.plugin.published import carrier
from cpu_backend.plugin.published.scheme import CURE

# An error in the output head goes straight into the logits, with no later layer to average it.
_MIN_VOCABULARY_BITS = 8
# A router is tiny, and an error in it sends a token to the wrong expert.
_ROUTERS = ("gate", "router", "shared_expert_gate")


class Packer:
    """Takes over the matrices of a model that has been built but not loaded."""

    def __init__(self, bits: int | None, load_config: LoadConfig) -> None:
        self._bits = bits
        self._show_progress = bits is not None and enable_tqdm(load_config.use_tqdm_on_load)
        self._progress: tqdm | None = None
        self._total = 0

    def adopt(self, model: torch.nn.Module) -> None:
        matrices: dict[int, _Matrix] = {}

        def matrix_of(name: str, layer: Any, bits: int | None, part: str = "weight") -> _Matrix:
            weight = getattr(layer, part)
            if id(weight) not in matrices:
                matrices[id(weight)] = _Matrix(f"{name}.{part}", weight, bits, self)
                self._total += weight.numel()
            return matrices[id(weight)]

        absorbed = {each.kv_b_proj for each in model.modules() if isinstance(each, MLAAttention)}
        layer: Any
        for name, layer in model.named_modules():
            if isinstance(layer, StageMissingLayer):
                continue  # It answers for a layer that has no memory, such as an embedder's head.
            method = getattr(layer, "quant_method", None)
            if type(method) is UnquantizedLinearMethod:
                if layer.weight.ndim != 2 or layer in absorbed:
                    layer.quant_method = UnpackedLinearMethod()
                    continue
                routes = not set(name.split(".")).isdisjoint(_ROUTERS)
                matrix = matrix_of(name, layer, None if routes else self._bits)
                matrix.pack_on_arrival()
                layer.quant_method = PackedLinearMethod(matrix.pack)
            elif isinstance(method, PackedExpertsMethod) and hasattr(layer, "w13_weight"):
                for part in ("w13_weight", "w2_weight"):
                    matrix = matrix_of(name, layer, self._bits, part)
                    matrix.pack_on_arrival()
                    method.packs.append(matrix.pack)
            elif type(method) is UnquantizedEmbeddingMethod:
                # These wait for the end of loading, when vLLM ties a head to an equal embedding.
                bits = self._bits and max(self._bits, _MIN_VOCABULARY_BITS)
                matrix = matrix_of(name, layer, bits)
                layer.quant_method = PackedEmbeddingMethod(partial(matrix.pack_for, layer))
            elif isinstance(layer, LogitsProcessor):
                layer.head_dtype = None  # Any other value makes it read the unpacked weight.

    def advance(self, weights: int) -> None:
        if not self._show_progress:
            return
        if self._progress is None:
            self._progress = tqdm(
                desc=f"Quantizing to {self._bits} bits",
                total=self._total,
                unit=" weights",
                unit_scale=True,
                # Whole lines, because vLLM prefixes each line that an engine process prints.
                bar_format="{l_bar}{bar:20}{r_bar}\n",
                mininterval=2,
            )
        self._progress.update(weights)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()


class _Matrix:
    """One weight on its way from the checkpoint to its packed form."""

    def __init__(self, name: str, weight: Any, bits: int | None, packer: Packer) -> None:
        self.weight = weight
        self._name = name
        self._bits = bits
        self._packer = packer
        self._size = weight.numel()
        self._arrived = 0
        self._coded: torch.Tensor | None = None
        self._coded_count = 0
        weight.to_be_packed = True
        # Unlike malloc's, this memory starts as zeros and all goes back to the system when freed.
        weight.data = pages.fresh(weight.nbytes).view(weight.dtype).view(weight.shape)

    def pack_on_arrival(self) -> None:
        load = self.weight.weight_loader

        @wraps(load)
        def load_and_pack(
            param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            self._require_loadable(loaded_weight)
            with carrier.received_by(self._place_of_codes), CopyCounter() as counter:
                result = load(param, loaded_weight, *args, **kwargs)
            self._arrived += counter.copied_numel
            if self._arrived >= self._size:
                self.pack()
            return result

        self.weight.weight_loader = load_and_pack

    def pack(self) -> None:
        if self.weight.numel() == 0:
            return
        # Some loaders write without going through weight_loader; then only the values can tell.
        if self._arrived < self._size and (self._arrived or not self.weight.any()):
            raise Refusal(
                f"The checkpoint lacks all or part of {self._name}, so the model would give "
                "nonsense. Check that it is complete and belongs to its config.json."
            )
        packed = None
        if self._coded is not None:
            # Parts that were quantized in different ways, or not at all, share only their values.
            packed = None if self._coded_count < self._arrived else coded.pack(self._coded)
            if packed is None:
                coded.add_values(self._coded, self.weight.data)
        if packed is None:
            require_finite(self._name, self.weight)
            packed = linear.pack(self.weight.data, self._bits)
        self.weight.packed = packed
        self._free()

    def pack_for(self, layer: Any) -> None:
        """Pack, unless the layer has since been tied to another weight."""
        if layer.weight is self.weight:
            self.pack()
        else:
            self._free()

    def _place_of_codes(self, part: torch.Tensor) -> torch.Tensor | None:
        weight = self.weight
        if part.untyped_storage().data_ptr() != weight.untyped_storage().data_ptr():
            return None
        if self._coded is None:
            self._coded = pages.fresh(8 * self._size).view(torch.int64).view(weight.shape)
        self._coded_count += part.numel()
        offset = self._coded.storage_offset() + part.storage_offset() - weight.storage_offset()
        return self._coded.as_strided(part.shape, part.stride(), offset)

    def _free(self) -> None:
        self._coded = None
        self.weight.data = torch.empty(0, dtype=self.weight.dtype)
        self._packer.advance(self._size)

    def _require_loadable(self, part: torch.Tensor) -> None:
        if not part.is_floating_point() or part.itemsize < 2:
            raise Refusal(
                f"The checkpoint stores {self._name} as {part.dtype}, so it is already quantized, "
                f"in a way that its config.json does not state or cpu-backend cannot read. {CURE}"
            )
        if self.weight.numel() == 0:
            raise Refusal(
                f"The checkpoint holds {self._name} more than once, and it is not clear which to "
                "use. Keep only one set of weight files in its directory."
            )


def require_finite(name: str, weight: torch.Tensor) -> None:
    if weight.numel() == 0 or not weight.is_floating_point():
        return
    if not all(math.isfinite(extreme) for extreme in torch.aminmax(weight.detach())):
        cure = "Download or export the checkpoint again."
        if weight.dtype == torch.float16:
            cure += " If it is not float16 itself, they may have overflowed: use --dtype auto."
        raise Refusal(f"{name} holds NaN or infinite values, which spoil every result. {cure}")
