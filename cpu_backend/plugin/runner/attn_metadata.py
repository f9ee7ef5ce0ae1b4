"""Tells each attention or state layer where the batch's requests lie."""

from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionType
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.model_states.interface import ModelState
from vllm.v1.worker.utils import AttentionGroup

from cpu_backend.plugin.layers.attention import PagedMetadata, PagedMetadataBuilder
from cpu_backend.plugin.runner.buffers import BatchBuffers
from cpu_backend.plugin.runner.input_batch import InputBatch

LayerMetadata = dict[str, PagedMetadata]
"""By layer name."""


@dataclass(frozen=True)
class AttentionLayout:
    """A model's layers, in vLLM's groups that share a block table and a metadata builder."""

    config: VllmConfig
    model_state: ModelState
    kv_cache_config: KVCacheConfig
    attn_groups: list[list[AttentionGroup]]

    def static_metadata(self, buffers: BatchBuffers) -> LayerMetadata:
        """What each builder would make, but over whole buffers, so that it fits every batch."""
        encoder_seq_lens = torch.zeros_like(buffers.seq_lens)
        metadata: LayerMetadata = {}
        for group in self._groups():
            kind, number = self._kind(group), group.kv_cache_group_id
            if kind == AttentionType.ENCODER_ONLY:
                paging = (buffers.seq_lens, buffers.seq_lens[:0], buffers.seq_lens[:0])
            else:
                crosses = kind == AttentionType.ENCODER_DECODER
                seq_lens = encoder_seq_lens if crosses else buffers.seq_lens
                paging = (seq_lens, buffers.block_tables[number], buffers.slot_mappings[number])
            block_size = group.get_metadata_builder(0).kv_cache_spec.block_size
            shared = PagedMetadata(buffers.query_start_loc, *paging, block_size)
            metadata |= dict.fromkeys(group.layer_names, shared)
        return metadata

    def build_metadata(self, batch: InputBatch) -> LayerMetadata:
        """The metadata of this batch alone, from the builders themselves."""
        tables = tuple(table[: len(batch.req_ids)] for table in batch.buffers.block_tables)
        slot_mappings = batch.buffers.slot_mappings[:, : batch.num_tokens]
        return self.model_state.prepare_attn(
            batch.to_vllm(), tables, slot_mappings, self.attn_groups, self.kv_cache_config
        )

    def rearranging_backend(self) -> str | None:
        """A backend whose builder rearranges every batch, as chunked local attention's does."""
        for group in self._groups():
            is_ours = type(group.get_metadata_builder(0)) is PagedMetadataBuilder
            if self._kind(group) == AttentionType.DECODER and not is_ours:
                return group.backend.__name__
        return None

    def cross_attention_layers(self) -> list[str]:
        groups = [g for g in self._groups() if self._kind(g) == AttentionType.ENCODER_DECODER]
        return [name for group in groups for name in group.layer_names]

    def _groups(self) -> list[AttentionGroup]:
        without_cache = getattr(self.model_state, "encoder_attn_groups", [])
        return [*(group for groups in self.attn_groups for group in groups), *without_cache]

    def _kind(self, group: AttentionGroup) -> str:
        layer = self.config.compilation_config.static_forward_context[group.layer_names[0]]
        return getattr(layer, "attn_type", AttentionType.DECODER)
