"""Users' own logits processors, which are written against the interface of vLLM's GPU runner."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    build_custom_logits_processors,
)

from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.sample.logits_processors import Logits, Tokens, row_context

logger = init_logger(f"vllm.{__name__}")

_SHARED_STATE = ("all_token_ids", "prompt_len", "prefill_len", "total_len")


class CustomProcessors:
    """Those of --logits-processors, and those that installed packages register."""

    def __init__(self, config: VllmConfig, batch: InputBatch) -> None:
        self._batch, states = batch, batch.states
        tensors = {name: getattr(states, name) for name in _SHARED_STATE}
        # On a GPU, each of these has a copy on the device and one on the host.
        copies = {name: SimpleNamespace(gpu=t, cpu=t, np=t.numpy()) for name, t in tensors.items()}
        view = SimpleNamespace(**vars(states) | copies)
        named = config.model_config.logits_processors or ()
        self._processors = build_custom_logits_processors(config, view, False, named)

    def for_request(self, req_index: int, params: SamplingParams) -> list["Custom"]:
        """Only a request that a processor accepts pays for it."""
        chosen = []
        for processor in self._processors:
            step = Custom(processor, self._batch, req_index)
            try:
                if processor.add_request(req_index, params):
                    chosen.append(step)
                processor.apply_staged_writes()
            except Exception as error:
                step.fail(error)
        return chosen


@dataclass(frozen=True)
class Custom:
    """One processor at work on one request. It gets a batch of that one row."""

    processor: LogitsProcessor
    batch: InputBatch
    req_index: int

    def __call__(self, logits: Logits, history: Tokens) -> None:
        row = torch.from_numpy(logits)[None]
        try:
            row.copy_(
                self.processor.apply(row, LogitsContext(**row_context(self.req_index, history)))
            )
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        message = f"The logits processor {type(self.processor).__name__} failed: {error!r}"
        logger.exception(message)
        req_id = self.batch.states.index_to_req_id[self.req_index]
        self.batch.errors[req_id] = RequestError("logits_processor", message)
