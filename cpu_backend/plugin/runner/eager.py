"""Adapters for vLLM's own step, which runs whatever is not replayed."""

import torch
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch, InputBuffers
from vllm.v1.worker.cpu.pp_utils import PPHandler


def describe(state: BatchReqState, buffers: InputBuffers) -> InputBatch:
    """vLLM's view of a filled batch: slices of the static buffers, with one logit per row."""
    rows, tokens = len(state.req_ids), state.num_tokens
    seats = torch.from_numpy(state.idx_mapping_np)
    starts, lengths = buffers.query_start_loc[: rows + 1], buffers.seq_lens[:rows]
    logit_starts = torch.arange(rows + 1, dtype=torch.int32)
    return InputBatch(
        **state._asdict(),
        num_reqs=rows,
        num_reqs_after_padding=rows,
        num_tokens_after_padding=tokens,
        idx_mapping=seats,
        expanded_idx_mapping=seats,
        expanded_local_pos=torch.zeros_like(lengths),
        query_start_loc=starts,
        query_start_loc_np=starts.numpy(),
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_computed_tokens_np=lengths.numpy() - state.num_scheduled_tokens,
        input_ids=buffers.input_ids[:tokens],
        positions=buffers.positions[:tokens],
        is_padding=buffers.is_padding[:tokens].fill_(False),
        logits_indices=starts[1:] - 1,
        cu_num_logits=logit_starts,
        cu_num_logits_np=logit_starts.numpy(),
        has_structured_output_reqs=False,
        prompt_lens=None,
    )


def share_tokens(pipeline: PPHandler, sampled: list[list[int]], batch: InputBatch) -> None:
    """Send each row's new token, if it has one, to the earlier pipeline ranks."""
    counts = torch.tensor([len(tokens) for tokens in sampled], dtype=torch.int32)
    padded = torch.tensor([tokens or [0] for tokens in sampled], dtype=torch.int64)
    pipeline.broadcast(padded, counts, torch.zeros_like(counts), batch)
