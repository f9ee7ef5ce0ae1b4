"""What a step does with adapters: it copies them into slots from memory, and reads no file."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models.transformers.fusers.packed_qkv import PackedQKVFuser


class AdapterSlots(LRUCacheWorkerLoRAManager):
    versions: Mapping[str, LoRAModel]
    """By digest, which an admitted request has for its path. The worker's registry fills it."""

    def create_lora_manager(self, model: Any, vllm_config: VllmConfig) -> Any:
        # vLLM gives no LoRA to a layer that a checkpoint holds fused, unless it is listed as its
        # own only part. Its Transformers backend does not list these.
        for fusers in getattr(model, "fusers", {}).values():
            for fuser in fusers:
                if isinstance(fuser, PackedQKVFuser):
                    model.packed_modules_mapping.setdefault(fuser.qkv_name, [fuser.qkv_name])
        return super().create_lora_manager(model, vllm_config)

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        return self.versions[lora_request.lora_path]
