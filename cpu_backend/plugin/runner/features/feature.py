"""The points of the step at which a feature can act."""

from collections.abc import Sequence

from vllm.v1.core.sched.output import SchedulerOutput

from cpu_backend.plugin.runner.failures import StepOutput
from cpu_backend.plugin.runner.input_batch import InputBatch


class Feature:
    """The runner calls these hooks in this order. A feature overrides those that it needs.

    A feature that gives the model an argument keeps it in a buffer that never moves, and names
    that in `ModelGraph.inputs` when it is constructed.
    """

    def warm_up(self) -> None:
        """Runs once, after the graph has run a dummy batch and before it is recorded."""

    def update_states(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        """Runs after vLLM's bookkeeping and before the batch is filled, even in an empty step."""

    def before_forward(self, batch: InputBatch, scheduled: SchedulerOutput) -> None:
        """Fills the feature's buffers for this batch."""

    def after_forward(self, batch: InputBatch) -> None:
        """Runs once the backbone has written the KV cache and the hidden states."""

    def before_head(self, logits_indices: Sequence[int]) -> None:
        """Runs each time before the head computes the logits of these tokens."""

    def after_sample(
        self, batch: InputBatch, scheduled: SchedulerOutput, output: StepOutput
    ) -> None:
        """Completes the output. It runs on ranks and models that sample nothing, too."""
