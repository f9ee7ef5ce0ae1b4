"""The model's step over buffers that never move, for any batch that they describe."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.models.interfaces import requires_raw_input_tokens
from vllm.sequence import IntermediateTensors
from vllm.v1.attention.backend import AttentionType

from cpu_backend.plugin.attention import PagedMetadata
from cpu_backend.replay import Unrecordable


@dataclass(frozen=True)
class Inputs:
    """One batch. The last two have an entry for each cache group."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_tables: tuple[torch.Tensor, ...]
    slots: torch.Tensor

    @classmethod
    def of(cls, runner: Any) -> Self:
        buffers, tables = runner.input_buffers, runner.block_tables
        tokens = (buffers.input_ids, buffers.positions, buffers.query_start_loc, buffers.seq_lens)
        return cls(*tokens, tuple(tables.input_block_tables), tables.slot_mappings)

    def tensors(self) -> dict[str, torch.Tensor]:
        named = {name: t for name, t in vars(self).items() if isinstance(t, torch.Tensor)}
        return named | {f"block_table {i}": table for i, table in enumerate(self.block_tables)}

    def copy(self) -> Self:
        copies: dict[str, Any] = {
            name: t.clone() for name, t in vars(self).items() if isinstance(t, torch.Tensor)
        }
        return replace(self, **copies, block_tables=tuple(t.clone() for t in self.block_tables))

    def take(self, whole: "Inputs", rows: int, tokens: range) -> None:
        """Become some `tokens` of a batch of `rows` requests. A request may be cut in two."""
        count, part = len(tokens), slice(tokens.start, tokens.stop)
        self.input_ids[:count] = whole.input_ids[part]
        self.positions[:count] = whole.positions[part]
        self.slots[:, :count] = whole.slots[:, part]
        starts = whole.query_starts.numpy()[: rows + 1]
        first = int(np.searchsorted(starts, tokens.start, "right")) - 1
        last = int(np.searchsorted(starts, tokens.stop, "left"))
        edges = starts[first : last + 1]
        self.query_starts.numpy()[: len(edges)] = np.clip(edges - tokens.start, 0, count)
        left_over = np.maximum(edges[1:] - tokens.stop, 0)
        self.seq_lens.numpy()[: last - first] = whole.seq_lens.numpy()[first:last] - left_over
        for own, table in zip(self.block_tables, whole.block_tables, strict=True):
            own[: last - first] = table[first:last]


class StaticStep:
    """Call it with a token count. A rank that is not the pipeline's last returns a dictionary."""

    def __init__(self, runner: Any, inputs: Inputs) -> None:
        self._runner, self.inputs = runner, inputs
        self._metadata = _metadata(runner, inputs)

    def __call__(self, tokens: int) -> Any:
        runner = self._runner
        arguments = {
            "input_ids": self.inputs.input_ids[:tokens],
            "positions": self.inputs.positions[:tokens],
            "intermediate_tensors": None,
            "inputs_embeds": None,
            **runner.model_state.prepare_dummy_inputs(1, tokens),
        }
        if not runner.is_first_pp_rank:
            handed_on = runner.intermediate_tensors[:tokens]
            arguments |= {"inputs_embeds": None, "intermediate_tensors": handed_on}
        embedded = arguments["inputs_embeds"] is not None or not runner.is_first_pp_rank
        if embedded and not requires_raw_input_tokens(runner.model):
            arguments["input_ids"] = None
        with set_forward_context(self._metadata, runner.vllm_config, num_tokens=tokens):
            result = runner.model(**arguments)
        return dict(result.tensors) if isinstance(result, IntermediateTensors) else result

    def logits(self, tokens: int) -> torch.Tensor:
        return self._runner.model.compute_logits(self(tokens))


def _metadata(runner: Any, inputs: Inputs) -> dict[str, PagedMetadata]:
    """What each layer's builder would make, but over whole buffers."""
    layers = runner.compilation_config.static_forward_context
    encoders = getattr(runner.model_state, "encoder_attn_groups", [])
    metadata: dict[str, PagedMetadata] = {}
    for group in (*(group for groups in runner.attn_groups for group in groups), *encoders):
        builder, number = group.get_metadata_builder(0), group.kv_cache_group_id
        kind = getattr(layers[group.layer_names[0]], "attn_type", AttentionType.DECODER)
        # A builder derived from ours, as for chunked local attention, rearranges every batch.
        if kind == AttentionType.DECODER and not type(builder).__module__.startswith("cpu_backend"):
            raise Unrecordable(f"{group.backend.__name__} prepares each batch in Python")
        if kind == AttentionType.ENCODER_ONLY:
            paging = (inputs.seq_lens, inputs.seq_lens[:0], inputs.seq_lens[:0])
        else:
            crosses = kind == AttentionType.ENCODER_DECODER
            lengths = runner.model_state.encoder_seq_lens if crosses else inputs.seq_lens
            paging = (lengths, inputs.block_tables[number], inputs.slots[number])
        block_size = builder.kv_cache_spec.block_size
        each = PagedMetadata(inputs.query_starts, *paging, block_size)
        metadata |= dict.fromkeys(group.layer_names, each)
    return metadata
