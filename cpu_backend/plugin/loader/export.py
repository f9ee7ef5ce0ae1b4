"""Loads a checkpoint as `--quantization` does, and hands each of its tensors back as codes.

A loader may rename, fuse and reorder tensors. So each matrix goes in as a source of rows, and the
packer tells where they ended up.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from vllm.config import ModelConfig

from cpu_backend.errors import Refusal
from cpu_backend.kernels import formats, portable_codes, repack
from cpu_backend.kernels.formats import Kind
from cpu_backend.kernels.linear import PackedWeight
from cpu_backend.kernels.portable_codes import Codes
from cpu_backend.plugin.loader import needless
from cpu_backend.plugin.loader.accounting import target_of
from cpu_backend.plugin.loader.checkpoint import CheckpointLoader
from cpu_backend.plugin.loader.model_loader import PackingLoader
from cpu_backend.plugin.quantization import exported
from cpu_backend.plugin.quantization.readers import Weights
from cpu_backend.plugin.quantization.tensor import QuantizedTensor


@dataclass
class _Original:
    """A tensor of the checkpoint."""

    tensor: torch.Tensor
    is_transposed: bool
    places: list[tuple[PackedWeight, int, range, torch.Tensor]] = field(default_factory=list)
    """A packed weight, one of its matrices, some rows of that, and which rows of ours they are."""

    @property
    def by_output(self) -> torch.Tensor:
        return self.tensor.mT if self.is_transposed else self.tensor

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        return self.by_output[torch.unravel_index(rows, self.by_output.shape[:-1])]

    def codes(self) -> tuple[Kind, Codes] | None:
        """None unless all rows were quantized, and those of one matrix together."""
        kinds = {packed.segments[0].format.kind for packed, *_ in self.places}
        if kinds not in ({formats.INT8}, {formats.INT4}):
            return None
        (kind,), shape = kinds, self.by_output.shape
        count, outputs = math.prod(shape[:-2]), shape[-2]
        whole = Codes.empty(kind, (count, *shape[-2:]))
        homes: dict[int, tuple[int, int]] = {}
        is_filled = torch.zeros(count * outputs, dtype=torch.bool)
        for packed, number, rows, own in self.places:
            (part,) = packed.parts()
            band = portable_codes.export_rows(part.stack[number], part.matrix, kind, rows)
            for matrix in (own // outputs).unique().tolist():
                if homes.setdefault(matrix, (id(packed), number)) != (id(packed), number):
                    return None
                whole.input_scales[matrix] = band.input_scales
            for each, values in zip(whole[:3], band[:3], strict=True):
                each.flatten(0, 1)[own] = values
            is_filled[own] = True
        codes = whole if len(shape) == 3 else Codes(*(each[0] for each in whole))
        return (kind, codes) if is_filled.all() else None


@dataclass(frozen=True, eq=False)
class _Traced(repack.FloatRows):
    original: _Original


class ExportLoader(PackingLoader, CheckpointLoader):
    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Weights:
        if getattr(model, "secondary_weights", None):
            raise Refusal(
                f"{model_config.model} takes some of its weights from another checkpoint, so an "
                "export would not be whole. Serve it with --quantization instead."
            )
        tensors, target = (
            list(super().get_all_weights(model_config, model)),
            target_of(model_config),
        )
        inputs_first = target.stacks_inputs_first({name: each.shape for name, each in tensors})
        self._originals: dict[str, _Original] = {}
        for name, tensor in tensors:
            is_matrix = (
                tensor.ndim in (2, 3) and min(tensor.shape[-2:]) > 1 and tensor.is_floating_point()
            )
            is_transposed = (
                inputs_first if tensor.ndim == 3 else target.conv1d and needless.in_block(name)
            )
            self._originals[name] = original = _Original(tensor, is_matrix and is_transposed)
            yield name, _traced(name, original, model_config.dtype) if is_matrix else tensor

    def on_packed(  # type: ignore[override]
        self, packed: PackedWeight, sources: list[repack.Source], index: torch.Tensor
    ) -> None:
        for number, own in enumerate(index.view(-1, packed.outputs)):
            for first, source, rows in repack.bands_of(sources, own):
                assert isinstance(source, _Traced)
                if torch.equal(source.columns, torch.arange(source.original.by_output.shape[-1])):
                    place = (packed, number, range(first, first + len(rows)), rows)
                    source.original.places.append(place)

    def tensors(self) -> Iterator[dict[str, torch.Tensor]]:
        """Once the model is loaded: what stands for each tensor of the checkpoint."""
        tables = [
            each.tensor
            for each in self._originals.values()
            if each.places and each.tensor.ndim == 2
        ]
        for name, original in self._originals.items():
            if found := original.codes():
                yield exported.parts_of(name, found[1], found[0], original.is_transposed)
            elif not self._is_tied_copy(name, original.tensor, tables):
                yield {name: _values(original.tensor)}

    def _is_tied_copy(self, name: str, tensor: torch.Tensor, kept: list[torch.Tensor]) -> bool:
        """The loader has dropped a head that equals its embedding, which is then quantized."""
        is_table = tensor.ndim == 2 and not needless.in_block(name)
        return is_table and any(
            torch.equal(tensor, each)
            for each in kept
            if each is not tensor and each.shape == tensor.shape
        )


def _traced(name: str, original: _Original, dtype: torch.dtype) -> torch.Tensor:
    *stack, outputs, inputs = original.by_output.shape
    sizes = (math.prod(stack) * outputs, torch.arange(inputs))
    source = _Traced(
        name, formats.FLOAT32, *sizes, lambda rows: _values(original.read(rows)), original
    )
    tensor = QuantizedTensor.of(source, dtype, stack)
    return tensor.mT if original.is_transposed else tensor


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.dequantized()
        if isinstance(tensor, QuantizedTensor)
        else tensor.clone(memory_format=torch.contiguous_format)
    )
