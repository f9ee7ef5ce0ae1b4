"""Fits an adapter to this rank's model. Each tensor is used, known to be needless, or refused.

vLLM alone would pad a tensor that is too small, and pass over one that has no layer.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress

import torch
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.model_executor.parameter import BasevLLMParameter

from cpu_backend.kernels import linear
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.lora import experts
from cpu_backend.plugin.lora.files import MERGE, AdapterContents, BadAdapter

_OTHER_MODEL = "Serve the base model that its adapter_config.json names."
_ROWS_AT_ONCE = 4096
# As shares of a row's largest weight: the rounding of 16-bit floats, and of 8-bit codes.
_ROUNDING, _QUANTIZED_ROUNDING = 2**-7, 2**-5


def fit(
    manager: LoRAModelManager, contents: AdapterContents, number: int, has_weights: bool
) -> LoRAModel:
    """All ranks call this together. `manager` is vLLM's, of the model's LoRA layers."""
    fitter = _Fitter(manager, has_weights)
    unused = set.intersection(*on_all_ranks(lambda: fitter.fit(contents, number)))
    if unused:
        raise BadAdapter(fitter.explain(unused))
    return fitter.adapter


class _Fitter:
    adapter: LoRAModel

    def __init__(self, manager: LoRAModelManager, has_weights: bool) -> None:
        self._manager, self._model, self._has_weights = manager, manager.model, has_weights
        mapper = getattr(self._model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        towers = manager.mm_mapping if manager.supports_mm else None
        self._towers = (*towers.tower_model, *towers.connector) if towers else ()

    def fit(self, contents: AdapterContents, number: int) -> set[str]:
        """Makes `adapter`, and returns the names for which this rank has no use."""
        try:
            return self._fit(contents.settings(), contents.tensors(), number)
        except BadAdapter:
            raise
        except (ValueError, TypeError) as error:  # vLLM's own checks do not name the adapter.
            raise BadAdapter(f"cannot be served: {error}") from error

    def _fit(self, settings: PEFTHelper, tensors: dict[str, torch.Tensor], number: int) -> set[str]:
        settings.validate_legal(self._manager.lora_config)
        others = {name for name in tensors if not self._is_adapter_weight(name)}
        unused = {name for name in others if not self._is_copy_of_model(name, tensors[name])}
        own = {name: tensor for name, tensor in tensors.items() if name not in others}
        self._require_sound(own)
        self.adapter = LoRAModel.from_lora_tensors(
            number,
            own,
            settings,
            device="cpu",
            dtype=self._manager.lora_config.lora_dtype,
            weights_mapper=self._mapper,
            skip_prefixes=getattr(self._model, "lora_skip_prefixes", None),
        )
        self._manager._validate_classification_head_lora(self.adapter)
        if not self.adapter.loras:
            raise BadAdapter(f"has no LoRA matrices. {MERGE}")
        for name, pair in self.adapter.loras.items():
            _require_pair(name, pair, self._experts_in(name))
        used = set(self._match_layers())
        for name, layer in self._manager.modules.items():
            if isinstance(layer, experts.ExpertsWithLoRA):
                experts.regroup(self._manager, self.adapter, name)
                used.add(name)
        for name, pair in self.adapter.loras.items():
            if name not in used and not self._is_needless(name, pair):
                unused.add(name)
        return unused

    def explain(self, unused: Collection[str]) -> str:
        names = sorted(unused)
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        layers = {name.rpartition(".")[2] for name in names}
        if not self.adapter.loras.keys() >= set(names):
            return f"holds {listed}, which are neither LoRA matrices nor the model's own. {MERGE}"
        if layers <= self._manager.disabled_embedding_modules:
            return (
                f"changes {listed}, and LoRA is off for embeddings and heads. Start with "
                "--enable-lora-embedding-modules."
            )
        if all(name.startswith(self._towers) for name in names):
            return f"changes {listed}, and only the language model can take LoRA. {MERGE}"
        cure = f"{_OTHER_MODEL} If this is it: {MERGE}"
        if self._manager.lora_config.target_modules is not None:
            cure = "Add them to --lora-target-modules, if the model has them."
        return f"has weights for {listed}, and this model has no such layer that takes LoRA. {cure}"

    def _is_adapter_weight(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(parse_fine_tuned_lora_name(name, self._mapper))
        return False

    def _require_sound(self, tensors: dict[str, torch.Tensor]) -> None:
        places: Counter[tuple[BaseLayerWithLoRA, str]] = Counter()
        for name, tensor in tensors.items():
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                raise BadAdapter(f"stores {name} as {tensor.dtype}. Save it with 16 or 32 bits.")
            _require_finite(name, tensor)
            place = parse_fine_tuned_lora_name(name, self._mapper), name.rpartition(".")[2]
            places[place] += 1
            if places[place] > 1:
                raise BadAdapter(f"holds {name} under two names. Save it again with peft.")

    def _experts_in(self, name: str) -> int:
        """For a stack of experts, peft keeps all their matrices in one pair."""
        if not name.removesuffix(".base_layer").endswith(".experts"):
            return 1
        counts = (getattr(each, "global_num_experts", 0) for each in self._manager.modules.values())
        return max(counts, default=0) or 1

    def _match_layers(self) -> Iterator[str]:
        """The names in the adapter that have a layer here."""
        for name, shape in self._layer_shapes():
            if (pair := self._manager._get_lora_layer_weights(self.adapter, name)) is None:
                continue
            given = (pair.output_dim, pair.input_dim)
            if given != shape:
                raise BadAdapter(
                    f"was made for another model: its {name} is {list(given)}, and this model's "
                    f"is {list(shape)}. {_OTHER_MODEL}"
                )
            yield pair.module_name

    def _layer_shapes(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Outputs and inputs of each LoRA layer over all ranks, by its name in an adapter."""
        for name, module in self._manager.modules.items():
            layer = module.base_layer
            if isinstance(module, experts.ExpertsWithLoRA):
                continue
            if isinstance(layer, VocabParallelEmbedding):
                yield name, (layer.embedding_dim, layer.org_vocab_size)
            elif not isinstance(layer, LinearBase):  # The head's LoRA wraps the logits processor.
                yield name, (module.vocab_size, module.hidden_size)
            else:
                parts = self._manager.packed_modules.get(name, [name])
                sizes = _whole_outputs(layer)
                # The first part may span several outputs, as Qwen3.5's in_proj_qkv does.
                first = max(len(sizes) - len(parts), 0) + 1
                outputs = [sum(sizes[:first]), *sizes[first:]]
                for part, size in zip(parts, outputs, strict=False):
                    yield part, (size, layer.input_size)

    def _is_needless(self, name: str, pair: LoRALayerWeights) -> bool:
        """For a part that never runs here, or in a tower that training on text left at zero."""
        untrained = name.startswith(self._towers) and not pair.lora_b.any()
        # An embedder does without the dense layer that BERT's family puts before a classifier.
        embeds = self._manager.is_pooling_model and not self._manager.supported_modules_to_save
        module = self._find(name)
        is_unused_pooler = embeds and module is None and "pooler" in name.split(".")
        return untrained or is_unused_pooler or isinstance(module, StageMissingLayer)

    def _find(self, name: str) -> BaseLayerWithLoRA | None:
        module = self._model
        for part in name.split("."):
            if isinstance(module, StageMissingLayer):
                break
            module = getattr(module, part, None)
        return module

    def _is_copy_of_model(self, name: str, tensor: torch.Tensor) -> bool:
        """peft saves whole embeddings and heads beside their LoRA matrices, changed or not."""
        plain = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        path, _, part = ((self._mapper and self._mapper.map_name(plain)) or plain).rpartition(".")
        names = (path, f"model.{path}", f"language_model.{path}")
        found = [getattr(layer, "base_layer", layer) for layer in map(self._find, names)]
        if isinstance(found[0], StageMissingLayer):
            return True
        layer = next((each for each in found if isinstance(each, VocabParallelEmbedding)), None)
        if layer is None or (weight := getattr(layer, part, None)) is None:
            return False
        if not self._has_weights:
            raise BadAdapter(
                f"holds {name}, which cannot be compared with the model's while that is asleep. "
                "Call wake_up() first."
            )
        if not _equals_table(layer, weight, tensor):
            raise BadAdapter(f"replaces {path} whole, with other weights than the model's. {MERGE}")
        return True


def _require_pair(name: str, pair: LoRALayerWeights, stacked: int) -> None:
    if pair.lora_a is None or pair.lora_b is None:
        raise BadAdapter(f"has only one of the two matrices of {name}. Save it again with peft.")
    a, b = pair.lora_a.shape, pair.lora_b.shape
    if len(a) != 2 or len(b) != 2 or not a[0] == b[1] == pair.rank * stacked:
        raise BadAdapter(
            f"has matrices of {list(a)} and {list(b)} for {name}, where its adapter_config.json "
            f"gives the rank {pair.rank}. Check that the two files belong together."
        )
    pair.optimize()  # This multiplies B by the scale, which may overflow as the cast may have.
    for matrix in (pair.lora_a, pair.lora_b):
        _require_finite(f"{name}, once it is scaled and cast to {matrix.dtype}", matrix)


def _require_finite(name: str, tensor: torch.Tensor) -> None:
    if not tensor.isfinite().all():
        raise BadAdapter(
            f"has NaN or infinite values in {name}. They would spoil every result. Use an earlier "
            "checkpoint of its training, or a wider --dtype if they overflowed."
        )


def _equals_table(layer: BaseLayerWithLoRA, weight: BasevLLMParameter, table: torch.Tensor) -> bool:
    """Whether this rank's rows of an embedding, a head or its bias are those of `table`."""
    packed = getattr(weight, "packed", None)
    width = (layer.embedding_dim,) if packed else tuple(weight.shape[1:])
    if table.shape != (layer.org_vocab_size, *width):
        return False
    rounding = _QUANTIZED_ROUNDING if packed and packed.is_quantized else _ROUNDING
    first, end = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
    for rows in torch.arange(end - first).split(_ROWS_AT_ONCE):
        ours = linear.embedding(rows, packed, torch.float32) if packed else weight.data[rows]
        theirs = table[first + rows].float()
        limit = rounding * theirs.abs().amax(-1, keepdim=True) + 1e-6
        if not ((ours - theirs).abs() <= limit).all():
            return False
    return True


def _whole_outputs(layer: BaseLayerWithLoRA) -> list[int]:
    """Without the copies of KV heads that ranks may hold."""
    if not hasattr(layer, "total_num_kv_heads"):
        return list(getattr(layer, "output_sizes", [layer.output_size]))
    kv_heads, size = layer.total_num_kv_heads, layer.head_size
    return [layer.total_num_heads * size, kv_heads * size, kv_heads * layer.v_head_size]
