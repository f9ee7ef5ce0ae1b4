"""KV blocks in files, for `--kv-transfer-config` with vLLM's `ExampleConnector`.

vLLM's class trusts any file that bears a prompt's name, and saves only a prompt's first chunk. Our
blocks have a private layout, so here each file carries a checksum of its contents and of all that
computed them. A file that does not match is a miss.
"""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from cpu_backend.host import settings
from cpu_backend.kernels import library
from cpu_backend.plugin.artifacts.keys import digest_of_weights

logger = init_logger(f"vllm.{__name__}")

_FORMAT = 1


@dataclass(frozen=True)
class _Transfer:
    """The whole blocks of one prompt, and the folder that has a file for each layer of them."""

    folder: Path
    blocks: list[int]


@dataclass
class _Transfers(KVConnectorMetadata):
    loads: list[_Transfer] = field(default_factory=list)
    saves: list[_Transfer] = field(default_factory=list)


@dataclass
class _Prompt:
    request: Request
    folder: Path
    blocks: list[int] = field(default_factory=list)
    is_saved: bool = False


class ExampleConnector(KVConnectorBase_V1):
    """vLLM makes one for the scheduler, which plans transfers, and one for each worker."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        named = self._kv_transfer_config.get_from_extra_config("shared_storage_path", None)
        self._root = Path(named) if named else settings.cache_dir() / "kv_blocks"
        self._folder_mode = 0o777 if named else 0o700
        self._block_size: int = vllm_config.cache_config.block_size
        self._prompts: dict[str, _Prompt] = {}
        self._to_load: set[str] = set()
        self._caches: dict[str, torch.Tensor] = {}
        self._origin = b""
        self._failed_blocks: set[int] = set()

    # The scheduler's side.

    def get_num_new_matched_tokens(self, request: Request, computed: int) -> tuple[int, bool]:
        if not os.path.isdir(self._folder(request)):
            return 0, False
        return max(self._prefix_length(request) - computed, 0), False

    def update_state_after_alloc(self, request: Request, blocks: object, external: int) -> None:
        if self._prefix_length(request):
            folder = self._folder(request)
            self._prompts[request.request_id] = _Prompt(request, folder, [], os.path.isdir(folder))
        if external:
            self._to_load.add(request.request_id)

    def build_connector_meta(self, step: SchedulerOutput) -> _Transfers:
        cached, transfers = step.scheduled_cached_reqs, _Transfers()
        scheduled = [
            (r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs
        ]
        scheduled += zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        )
        for request_id, new_blocks, computed in scheduled:
            if (prompt := self._prompts.get(request_id)) is None:
                continue
            prompt.blocks += new_blocks[0] if new_blocks else ()
            length = self._prefix_length(prompt.request)
            blocks = prompt.blocks[: length // self._block_size]
            # What has to be computed was not in the files, or was damaged there.
            prompt.is_saved &= computed >= length
            complete = computed + step.num_scheduled_tokens[request_id] >= length
            if request_id in self._to_load:
                transfers.loads.append(_Transfer(prompt.folder, blocks))
            # A load may fail, and spoil other requests of its step that share its blocks.
            elif complete and not prompt.is_saved and not self._to_load:
                transfers.saves.append(_Transfer(prompt.folder, blocks))
                prompt.is_saved = True
        self._to_load.clear()
        return transfers

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self._prompts.pop(request.request_id, None)
        return False, None

    def _prefix_length(self, request: Request) -> int:
        """The whole blocks before the prompt's last token, which is always computed."""
        return (request.num_prompt_tokens - 1) // self._block_size * self._block_size

    def _folder(self, request: Request) -> Path:
        length = self._prefix_length(request)
        media_adapter_and_salt, _ = generate_block_hash_extra_keys(request, 0, length, 0)
        model = self._vllm_config.model_config.model
        key = [_FORMAT, model, request.prompt_token_ids[:length], media_adapter_and_salt]
        return self._root / blake3(json.dumps(key, default=repr).encode()).hexdigest()

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._caches = kv_caches

    def identify(self, model: torch.nn.Module) -> None:
        """Hash all that decides the bytes of a block, but for the request."""
        config = self._vllm_config
        facts = [
            library.variant(),
            config.model_config.hf_config.to_dict(),
            config.model_config.max_model_len,
            config.cache_config.cache_dtype,
            config.parallel_config.tensor_parallel_size,
            {name: (cache.dtype, cache.shape[1:]) for name, cache in self._caches.items()},
        ]
        digest = blake3(json.dumps(facts, default=repr).encode())
        digest.update(Path(library.variant_path()).read_bytes())
        self._origin = digest.update(digest_of_weights(model).encode()).digest()

    def start_load_kv(self, forward_context: object, **_: object) -> None:
        for load in self._get_connector_metadata().loads:
            try:
                stored = {layer: self._read(load.folder, layer) for layer in self._caches}
            except (OSError, SafetensorError, ValueError) as error:
                logger.info("The KV blocks in %s are computed again: %s", load.folder, error)
                self._failed_blocks.update(load.blocks)
                stored = {layer: cache.new_zeros(()) for layer, cache in self._caches.items()}
            for layer, cache in self._caches.items():
                cache[load.blocks] = stored[layer]

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """All layers are loaded before the step."""

    def save_kv_layer(self, *args: object, **kwargs: object) -> None:
        """All layers are saved after the step."""

    def wait_for_save(self) -> None:
        for each in self._get_connector_metadata().saves:
            try:
                each.folder.mkdir(self._folder_mode, parents=True, exist_ok=True)
                for layer, cache in self._caches.items():
                    self._write(each.folder, layer, cache[each.blocks])
            except OSError as error:
                logger.warning("KV blocks cannot be saved in %s: %s", each.folder, error)

    def _read(self, folder: Path, layer: str) -> torch.Tensor:
        with safe_open(_file(folder, layer), "pt") as file:
            blocks, metadata = file.get_tensor("kv_cache"), file.metadata() or {}
        if metadata.get("checksum") != self._checksum(folder, layer, blocks):
            raise ValueError("they are damaged, or of other weights, kernels or settings")
        return blocks

    def _write(self, folder: Path, layer: str, blocks: torch.Tensor) -> None:
        """Another server may be reading the old file, so that is replaced and never written to."""
        metadata = {"checksum": self._checksum(folder, layer, blocks)}
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            draft = Path(staging, "draft")
            draft.write_bytes(save({"kv_cache": blocks}, metadata))
            draft.replace(_file(folder, layer))

    def _checksum(self, folder: Path, layer: str, blocks: torch.Tensor) -> str:
        digest = blake3(self._origin + f"{folder.name} {layer} {blocks.shape}".encode())
        return digest.update(_bytes(blocks)).hexdigest()


def _file(folder: Path, layer: str) -> Path:
    return folder / f"{layer}.rank{get_tensor_model_parallel_rank()}.safetensors"


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data
