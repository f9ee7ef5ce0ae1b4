"""The model's steps, recorded once over the runner's static buffers."""

from collections import Counter
from dataclasses import dataclass

import torch
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_backend import replay
from cpu_backend.plugin.attention import PagedBackend, PagedMetadata
from cpu_backend.plugin.stored.programs import StoredPrograms

logger = init_logger(f"vllm.{__name__}")

_PYTHON_OPS = ("vllm", "vllm_ir")
"""The namespaces in which vLLM wraps Python functions as PyTorch ops."""


@dataclass(frozen=True)
class Recording:
    """Each program takes the batch's token count."""

    forward: replay.Program
    """Any batch, to the hidden state of each token."""
    decode: replay.Program
    """A batch of one token per request, straight to its logits."""

    def start_profile(self) -> None:
        self.forward.start_profile()
        self.decode.start_profile()

    def stop_profile(self) -> Counter[str]:
        seconds = Counter(self.forward.stop_profile())
        seconds.update(self.decode.stop_profile())
        return seconds


def record(runner: StandaloneCPUModelRunner, stored: StoredPrograms | None) -> Recording | None:
    """Record the runner's model, or log why its steps will run eagerly."""
    try:
        _require_static_step(runner)
        recording = _record(runner, stored)
    except replay.Unrecordable as reason:
        logger.warning("Steps run eagerly, which is slower than replaying them: %s", reason)
        return None
    logger.info("Decode step: %s", recording.decode.summary())
    return recording


def _require_static_step(runner: StandaloneCPUModelRunner) -> None:
    if runner.parallel_config.world_size_across_dp > 1:
        raise replay.Unrecordable("the ranks exchange data during a step")
    # A backend derived from ours, as for chunked local attention, rearranges every batch.
    for groups in runner.attn_groups:
        for group in groups:
            if group.backend is not PagedBackend:
                raise replay.Unrecordable(f"{group.backend.__name__} prepares each batch in Python")


def _record(runner: StandaloneCPUModelRunner, stored: StoredPrograms | None) -> Recording:
    model, buffers, tables = runner.model, runner.input_buffers, runner.block_tables
    metadata = {
        layer: PagedMetadata(buffers.query_start_loc, buffers.seq_lens, block_table, slots)
        for group, block_table, slots in zip(
            runner.kv_cache_config.kv_cache_groups,
            tables.input_block_tables,
            tables.slot_mappings,
            strict=True,
        )
        for layer in group.layer_names
    }

    def forward(tokens: int) -> torch.Tensor:
        with set_forward_context(metadata, runner.vllm_config, num_tokens=tokens):
            return model(
                input_ids=buffers.input_ids[:tokens],
                positions=buffers.positions[:tokens],
                intermediate_tensors=None,
                inputs_embeds=None,
            )

    def decode(tokens: int) -> torch.Tensor:
        return model.compute_logits(forward(tokens))

    tokens, requests = runner.max_num_tokens, min(runner.max_num_reqs, runner.max_num_tokens)

    def record_both() -> dict[str, replay.Program]:
        return {
            "forward": replay.record(forward, tokens, _PYTHON_OPS),
            "decode": replay.record(decode, requests, _PYTHON_OPS),
        }

    if stored is None:
        return Recording(**record_both())
    static = {"input_ids": buffers.input_ids, "positions": buffers.positions}
    for layer, paging in metadata.items():
        static |= {f"{layer} {name}": tensor for name, tensor in vars(paging).items()}
    limits = [tokens, requests, tables.block_sizes]
    return Recording(**stored.recall_or(record_both, lambda: decode(2), model, static, limits))
