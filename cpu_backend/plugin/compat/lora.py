"""Patches of the way in which vLLM takes in LoRA adapters.

vLLM reads an adapter in the middle of a step whenever it is not loaded, where a fault ends the
engine. And it knows an adapter by its id and its path, though the files there may change.
"""

import functools
import inspect
from collections import defaultdict, deque
from typing import Any

from vllm.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm.logger import init_logger
from vllm.lora.dp_manager import DPLoRAManager
from vllm.lora.request import LoRARequest

from cpu_backend.plugin.compat.patching import override

logger = init_logger(f"vllm.{__name__}")


@functools.cache
def load_adapters_early() -> None:
    _admit_in_engine_core()
    _load_on_arrival_offline()
    _load_on_arrival_in_server()


def _admit_in_engine_core() -> None:
    """Bind each request to the present version of its adapter, before the scheduler sees it.

    A scheduler class of ours could not do this, since it cannot call the workers.
    """
    from vllm.v1.engine.core import EngineCore, EngineCoreProc

    add_request = EngineCore.add_request

    @functools.wraps(add_request)
    def admit_and_add(core: Any, request: Any, *args: Any, **kwargs: Any) -> None:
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

    EngineCore.add_request = admit_and_add


def _admit(core: Any, request: Any) -> None:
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


def _load_on_arrival_offline() -> None:
    """Have `vllm.LLM` raise a bad adapter's error before it has taken the request in."""
    from vllm.v1.engine.llm_engine import LLMEngine

    add_request = LLMEngine.add_request

    @functools.wraps(add_request)
    def load_and_add(engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(add_request).bind(engine, *args, **kwargs).arguments
        adapter: Any = given.get("lora_request")
        if adapter is not None and engine.vllm_config.lora_config is not None:
            taken = dict(engine._lora_adapters)
            try:
                engine.add_lora(adapter)
            except Exception:
                engine._lora_adapters = taken  # A refused adapter does not use up its id.
                raise
        return add_request(engine, *args, **kwargs)

    LLMEngine.add_request = load_and_add


def _load_on_arrival_in_server() -> None:
    """Tell the client why its adapter failed. The engine's core can report only that it did."""
    from vllm.v1.engine import async_llm

    def create(config: Any, client: Any) -> DPLoRAManager:
        if config.lora_config is None:
            return DPLoRAManager(client)
        return _EarlyLoader(client, config.lora_config.max_cpu_loras)

    override(async_llm, "create_dp_lora_manager", create)


class _EarlyLoader(DPLoRAManager):
    """A call to the engine waits for the end of a step, so recently used adapters get none."""

    def __init__(self, client: Any, capacity: int) -> None:
        super().__init__(client)
        self._capacity = capacity
        self._recent: dict[int, str] = {}  # Paths by id. The least recently used comes first.

    async def add_lora(self, request: LoRARequest) -> bool:
        added = await super().add_lora(request)
        self._note(request)
        return added

    async def remove_lora(self, lora_id: int) -> bool:
        self._recent.pop(lora_id, None)
        return await super().remove_lora(lora_id)

    async def ensure_loaded(self, request: LoRARequest | None) -> None:
        from vllm.v1.engine.exceptions import EngineDeadError

        if request is None:
            return
        if not request.load_inplace and self._recent.get(request.lora_int_id) == request.lora_path:
            self._note(request)
            return
        try:
            await self.add_lora(request)
        except EngineDeadError:
            raise
        except Exception as error:  # Only its text has come from the engine's process.
            missing = LoRAAdapterNotFoundError(request.lora_name, request.lora_path)
            if str(missing) in str(error):
                raise missing from None
            raise VLLMValidationError(str(error)) from None

    def _note(self, request: LoRARequest) -> None:
        self._recent.pop(request.lora_int_id, None)
        self._recent[request.lora_int_id] = request.lora_path
        if len(self._recent) > self._capacity:
            del self._recent[next(iter(self._recent))]
