"""Wrappers of how vLLM takes in LoRA adapters. patches.py gives the reasons."""

from __future__ import annotations

import inspect
import logging
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.dp_manager import DPLoRAManager
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.request import Request

logger = logging.getLogger(f"vllm.{__name__}")


def admit_request(
    add_request: Original, core: EngineCore, request: Request, *args: object, **kwargs: object
) -> None:
    """Bind a request to the present version of its adapter, before the scheduler sees it."""
    from vllm.v1.engine.core import EngineCoreProc

    # More input for an open request comes under that request's id, and keeps its adapter.
    if request.lora_request is not None and request.request_id not in core.scheduler.requests:
        try:
            _admit(core, request)
        except Exception:
            if not isinstance(core, EngineCoreProc):
                raise
            logger.exception("Request %s fails for want of its adapter.", request.request_id)
            core._send_error_outputs_to_client([request.request_id], request.client_index)
            return
    add_request(core, request, *args, **kwargs)


def _admit(core: EngineCore, request: Request) -> None:
    users = vars(core).setdefault("_requests_by_adapter", defaultdict(deque))
    for version, request_ids in list(users.items()):
        while request_ids and request_ids[0] not in core.scheduler.requests:
            request_ids.popleft()
        if not request_ids:
            del users[version]
    admitted = core.collective_rpc("admit_lora", args=(request.lora_request, set(users)))[0]
    users[admitted.lora_int_id].append(request.request_id)
    request.lora_request = admitted
    request.block_hashes.clear()
    request.update_block_hashes()


def load_on_arrival(
    add_request: Original, engine: LLMEngine, *args: object, **kwargs: object
) -> str:
    """Have `vllm.LLM` raise a bad adapter's error before it has taken the request in."""
    given = inspect.signature(add_request).bind(engine, *args, **kwargs).arguments
    adapter = given.get("lora_request")
    if adapter is not None and engine.vllm_config.lora_config is not None:
        taken = dict(engine._lora_adapters)
        try:
            engine.add_lora(adapter)
        except Exception:
            engine._lora_adapters = taken  # A refused adapter does not use up its id.
            raise
    return add_request(engine, *args, **kwargs)


def create_early_loader(_: Original, config: VllmConfig, client: EngineCoreClient) -> DPLoRAManager:
    from vllm.lora.dp_manager import DPLoRAManager

    from cpu_backend.plugin.lora.early_loader import EarlyLoader

    if config.lora_config is None:
        return DPLoRAManager(client)
    return EarlyLoader(client, config.lora_config.max_cpu_loras)


def with_our_experts(layers: tuple[type, ...]) -> tuple[type, ...]:
    from cpu_backend.plugin.lora.experts import ExpertsWithLoRA

    return ExpertsWithLoRA, *layers
