"""Packs, and if asked quantizes, each weight as soon as the checkpoint has delivered all of it.

The original is freed at once, so loading needs room for the packed model and little more.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps

import torch
from tqdm import tqdm
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.reload.meta import CopyCounter
from vllm.model_executor.model_loader.weight_utils import default_weight_loader, enable_tqdm

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, pages, repack
from cpu_backend.plugin.layers.linear import (
    PackedEmbeddingMethod,
    PackedLinearMethod,
    UnpackedLinearMethod,
)
from cpu_backend.plugin.layers.moe import PackedMoEMethod
from cpu_backend.plugin.loader.files import missing
from cpu_backend.plugin.loader.matrices import Matrix, Role, matrices_of
from cpu_backend.plugin.quantization import methods
from cpu_backend.plugin.quantization.scheme import CURE
from cpu_backend.plugin.quantization.tensor import QuantizedTensor
from cpu_backend.plugin.server import footprint

Loader = Callable[..., object]
Packed = Callable[[linear.PackedWeight, list[repack.Source], torch.Tensor], None]
"""Is told of a weight that was packed here, with the sources and the index of its rows."""


class Packer:
    """Takes over the matrices of a model that has been built but not loaded."""

    def __init__(self, model_config: ModelConfig, load_config: LoadConfig) -> None:
        self._bits = bits = methods.weight_bits(model_config.quantization)
        # vLLM compares such a head with the embedding, and takes such a classifier from its rows.
        self.reads_tables = (
            model_config.word_embeddings_untied_by_checkpoint
            or model_config.convert_type == "classify"
        )
        self.quantizes = bits is not None
        self.on_packed: Packed | None = None
        self._by_address: dict[int, _Loading] = {}
        self._show_progress = bits is not None and enable_tqdm(load_config.use_tqdm_on_load)
        self._progress: tqdm | None = None
        self._total = 0

    def adopt(self, model: torch.nn.Module) -> None:
        loading: dict[int, _Loading] = {}
        for matrix in list(matrices_of(model, self._bits)):
            if matrix.role is Role.ABSORBED:
                continue
            if id(matrix.weight) not in loading:
                loading[id(matrix.weight)] = _Loading(matrix, self)
                address = matrix.weight.untyped_storage().data_ptr()
                self._by_address[address] = loading[id(matrix.weight)]
                self._total += matrix.weight.numel()
            own, layer = loading[id(matrix.weight)], matrix.layer
            if isinstance(bias := getattr(layer, "bias", None), torch.Tensor):
                # vLLM leaves it uninitialized, and does not notice if the checkpoint lacks it.
                bias.data.fill_(math.nan)
            if matrix.role is Role.TABLE:
                layer.quant_method = PackedEmbeddingMethod(partial(own.pack_for, layer))
                # On a CPU with AMX, vLLM would pack a head itself, by a kernel that it lacks.
                if vars(layer).get("process_weights_after_loading"):
                    del layer.process_weights_after_loading
            elif isinstance(layer.quant_method, PackedMoEMethod):
                layer.quant_method.packs.append(own.pack)
            else:
                layer.quant_method = PackedLinearMethod(own.pack)
        for module in model.modules():
            if type(vars(module).get("quant_method")) is UnquantizedLinearMethod:
                module.quant_method = UnpackedLinearMethod()
            elif isinstance(module, LogitsProcessor):
                module.head_dtype = None  # Any other value makes it read the unpacked weight.

    def receive(self, target: torch.Tensor, source: QuantizedTensor) -> bool:
        """Some loaders copy into a weight without calling its `weight_loader`."""
        own = self._by_address.get(target.untyped_storage().data_ptr())
        return own is not None and own.receive(target, source)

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


class _Loading:
    """One weight on its way from the checkpoint to its packed form."""

    def __init__(self, matrix: Matrix, packer: Packer) -> None:
        self.weight = weight = matrix.weight
        self._name, self._bits, self._packer = matrix.name, matrix.bits, packer
        self._is_table = matrix.role is Role.TABLE
        self._place = list(weight.shape)
        if self._is_table:  # A rank holds some of its rows, and padding.
            self._place[0] = matrix.layer.org_vocab_size
        self._size = weight.numel()
        self._arrived = 0
        self._sources: list[repack.Source] = []
        self._row_index: torch.Tensor | None = None
        """Where each row's codes are, once quantized ones have arrived."""
        self._has_values = True
        """Whether `weight` holds all that has arrived."""
        weight.to_be_packed = True
        # Unlike malloc's, this memory starts as zeros and all goes back to the system when freed.
        weight.data = pages.fresh(weight.nbytes).view(weight.dtype).view(weight.shape)
        load = getattr(weight, "weight_loader", default_weight_loader)  # torch's tables have none.
        watch = self._load_table if self._is_table else self._load_and_pack
        weight.weight_loader = wraps(load)(lambda *args, **kwargs: watch(load, *args, **kwargs))

    def _load_table(self, load: Loader, *args: object, **kwargs: object) -> object:
        """A table waits for the end of loading, when vLLM ties a head to an equal embedding."""
        with self._naming_its_place():
            result = load(*args, **kwargs)
        self._arrived = self._size
        return result

    def _load_and_pack(
        self,
        load: Loader,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> object:
        self._require_loadable(loaded_weight)
        with self._naming_its_place(), CopyCounter() as counter:
            result = load(param, loaded_weight, *args, **kwargs)
        self._arrived += counter.copied_numel
        if self._arrived >= self._size:
            self.pack()
        return result

    @contextmanager
    def _naming_its_place(self) -> Iterator[None]:
        """vLLM's loaders check shapes with bare assertions."""
        try:
            yield
        except AssertionError as error:
            raise ValueError(f"for {self._name}, which is {self._place}") from error

    def pack(self) -> None:
        if self.weight.numel() == 0:
            return
        index = self._row_index
        if index is not None and self._is_table:
            # A padding row is never read. As a copy of the first, it needs no segment of its own.
            index = index.where(index != repack.NO_SOURCE, index[0])
        # Some loaders write without going through weight_loader; then only the values can tell.
        is_whole = self._arrived >= self._size or (index is not None and index.min() >= 0)
        if not is_whole and (self._arrived or not self.weight.any()):
            raise missing(self._name)
        if index is None or self._has_values:
            require_finite(self._name, self.weight)
            self.weight.packed = linear.pack(self.weight.data, self._bits)
        else:
            self.weight.packed = self._repacked(index)
            footprint.trim_heap()  # Or else the scratch of all sizes of matrices piles up.
        if self._packer.on_packed and self._row_index is not None:
            self._packer.on_packed(self.weight.packed, self._sources, self._row_index)
        self._free()

    def _repacked(self, index: torch.Tensor) -> linear.PackedWeight:
        try:
            packed, has_plain_rows = repack.pack(self._sources, index, self.weight.data)
        except ValueError as error:
            raise Refusal(
                f"{self._name} cannot be loaded: {error}. Download or export the checkpoint again."
            ) from error
        if has_plain_rows:
            require_finite(self._name, self.weight)
        return packed

    def pack_for(self, layer: torch.nn.Module) -> None:
        """Pack, unless the layer has since been tied to another weight."""
        if layer.weight is self.weight:
            self.pack()
        else:
            self._free()

    def receive(self, target: torch.Tensor, source: QuantizedTensor) -> bool:
        """Note where the rows go, if `target` is made of whole ones. False asks for the values."""
        weight, dim = self.weight, source.input_dim
        inputs = weight.shape[-1]
        is_ours = target.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
        if not is_ours or target.shape != source.shape:
            return False
        if target.shape[dim] != inputs or target.stride(dim) != 1:
            return False
        offsets = torch.tensor(target.storage_offset() - weight.storage_offset())
        for size, stride in zip(source.row_index.shape, target.stride(), strict=True):
            offsets = offsets[..., None] + torch.arange(size) * stride
        if (offsets % inputs).any():
            return False
        if self._row_index is None:
            self._row_index = torch.full((self._size // inputs,), repack.NO_SOURCE)
        self._row_index[offsets // inputs] = repack.renumbered(source.row_index, len(self._sources))
        self._sources += source.sources
        is_to_quantize = self._packer.quantizes and all(
            each.kind.bits >= 16 for each in source.sources
        )
        if is_to_quantize or (self._is_table and self._packer.reads_tables):
            return False
        self._has_values = False
        return True

    def _free(self) -> None:
        self._sources, self._row_index = [], None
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
    if weight.numel() == 0 or weight.is_meta or not weight.is_floating_point():
        return
    if not all(math.isfinite(extreme) for extreme in torch.aminmax(weight.detach())):
        if name.endswith(".bias") and weight.isnan().all():
            raise missing(name)
        cure = "Download or export the checkpoint again."
        if weight.dtype == torch.float16:
            cure += " If it is not float16 itself, they may have overflowed: use --dtype auto."
        raise Refusal(f"{name} holds NaN or infinite values, which spoil every result. {cure}")
