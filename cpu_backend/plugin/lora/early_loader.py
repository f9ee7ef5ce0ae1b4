"""Loads a request's adapter in the server, before the engine sees the request."""

from vllm.exceptions import LoRAAdapterNotFoundError, VLLMValidationError
from vllm.lora.dp_manager import DPLoRAManager
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.engine.exceptions import EngineDeadError


class EarlyLoader(DPLoRAManager):
    """A call to the engine waits for the end of a step, so recently used adapters get none."""

    def __init__(self, client: EngineCoreClient, capacity: int) -> None:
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
