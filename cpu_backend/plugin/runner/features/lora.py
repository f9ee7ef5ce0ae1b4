"""LoRA: tells the kernels which adapter slot each token uses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.lora_utils import LoraState

from cpu_backend.plugin.runner.buffers import flat_view
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.input_batch import InputBatch

if TYPE_CHECKING:  # vLLM's LoRA modules take a second to import.
    from cpu_backend.plugin.lora.slots import AdapterSlots


class LoRA(Feature):
    def __init__(self, slots: "AdapterSlots", state: LoraState) -> None:
        self._slots, self._requests = slots, state.lora_requests
        self._token_slots = flat_view(slots.punica_wrapper.token_slots)
        self._logits_slots = flat_view(slots.punica_wrapper.logits_slots)

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        requests = [self._requests.get(req_id) for req_id in batch.req_ids]
        for row, slot in enumerate(self._slots.slots_of(requests)):
            start, positions = batch.span(row)
            for index in range(start, start + len(positions)):
                self._token_slots[index] = slot

    def before_head(self, logits_indices: Sequence[int]) -> None:
        for row, index in enumerate(logits_indices):
            self._logits_slots[row] = self._token_slots[index]

    def before_pooler(self, req_ids: Sequence[str], token_counts: Sequence[int]) -> None:
        """A classifier's head reads vLLM's own mapping, of just the requests that it is given."""
        self._slots.map_requests([self._requests.get(each) for each in req_ids], token_counts)
