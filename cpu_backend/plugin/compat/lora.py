"""Patches of the way in which vLLM takes in LoRA adapters."""

import functools
import inspect
from typing import Any


@functools.cache
def load_adapters_early() -> None:
    """Have `vllm.LLM` load a new adapter as its request arrives, as the server does.

    Otherwise a bad one is first read in the middle of a step, and fails the engine.
    """
    from vllm.v1.engine.llm_engine import LLMEngine

    add_request = LLMEngine.add_request

    @functools.wraps(add_request)
    def load_and_add(engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(add_request).bind(engine, *args, **kwargs).arguments
        adapter: Any = given.get("lora_request")
        enabled = adapter is not None and engine.vllm_config.lora_config is not None
        if enabled and (adapter.load_inplace or adapter.lora_int_id not in engine.list_loras()):
            engine.add_lora(adapter)
        return add_request(engine, *args, **kwargs)

    LLMEngine.add_request = load_and_add
