"""What a step does with adapters: it copies them into slots from memory, and reads no file."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import torch
from vllm.config import VllmConfig
from vllm.lora.layers import LoRAMapping, VocabParallelEmbeddingWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models.interfaces import SupportsLoRA, supports_lora
from vllm.model_executor.models.transformers.fusers.packed_qkv import PackedQKVFuser

from cpu_backend.errors import Refusal
from cpu_backend.plugin.layers import lora


class AdapterSlots(LRUCacheWorkerLoRAManager):
    versions: Mapping[str, LoRAModel]
    """By digest, which an admitted request has for its path. The worker's registry fills it."""

    @classmethod
    def on(cls, model: SupportsLoRA, config: VllmConfig) -> Self:
        """Wrap the model's layers in ones that have slots."""
        if not supports_lora(model):
            architecture = config.model_config.architectures[0]
            raise Refusal(f"There is no LoRA for {architecture}. Remove --enable-lora.")
        # vLLM gives no LoRA to a layer that a checkpoint holds fused, unless it is listed as its
        # own only part. Its Transformers backend does not list these.
        for fusers in getattr(model, "fusers", {}).values():
            for fuser in fusers:
                if isinstance(fuser, PackedQKVFuser):
                    model.packed_modules_mapping.setdefault(fuser.qkv_name, [fuser.qkv_name])
        slots = cls(config, torch.device("cpu"), model.embedding_modules)
        for module in slots.create_lora_manager(model, config).modules():
            if isinstance(module, VocabParallelEmbeddingWithLoRA):
                module.forward = partial(lora.embed, module)
        return slots

    @cached_property
    def punica_wrapper(self) -> lora.PunicaWrapperCPU:
        """The language model's, which is the first that vLLM makes."""
        return next(iter(self._adapter_manager.punica_wrapper_mapping.values()))

    def slots_of(self, requests: Sequence[LoRARequest | None]) -> list[int]:
        """Put each request's adapter into a slot, unless it has one. No adapter is slot -1."""
        held = self._adapter_manager.lora_index_to_id
        for request in requests:
            if request is not None and request.lora_int_id not in held:
                with torch.inference_mode():
                    self.set_active_adapters({each for each in requests if each is not None}, None)
                held = self._adapter_manager.lora_index_to_id
        return [-1 if each is None else held.index(each.lora_int_id) for each in requests]

    def map_requests(self, requests: Sequence[LoRARequest | None], counts: Sequence[int]) -> None:
        """Give vLLM's layers the adapter of each request, and of each of its `counts` tokens."""
        ids = tuple(0 if each is None else each.lora_int_id for each in requests)
        by_token = tuple(
            each for each, count in zip(ids, counts, strict=True) for _ in range(count)
        )
        self._adapter_manager.set_adapter_mapping(LoRAMapping(by_token, ids, is_prefill=True))

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        return self.versions[lora_request.lora_path]
