"""vLLM's attention backend interface, on our paged attention kernel."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, KVCacheSpec

from cpu_backend.errors import Refusal
from cpu_backend.kernels import attention

BYTE_CACHES = {
    "fp8": "e4m3",
    "fp8_e4m3": "e4m3",
    "fp8_e5m2": "e5m2",
    "fp8_per_token_head": "e4m3",
    "int8_per_token_head": "int8",
}
"""The codes of `--kv-cache-dtype`. All have a scale for each token and head, so none saturates."""


@dataclass
class PagedMetadata:
    """Where a step's requests lie. Each tensor may be longer than the step needs.

    The runner passes its whole static buffers, so that one recording serves every batch.
    """

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor  # vLLM's cross-attention sets it, by this name.
    block_size: int
    ahead: torch.Tensor | None = None
    """How many later tokens each one sees, where those of an image see each other."""
    draft_rows: torch.Tensor | None = None
    """Where a recurrent layer keeps the states after drafts."""

    @property
    def paging(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.block_table, self.query_start_loc, self.seq_lens


def require_supported(layer: AttentionSelectorConfig) -> None:
    """Refuse attention that only shows when a model's layers are built."""
    kinds = {
        "sparse attention": layer.use_sparse or layer.use_rswa,
        "a decoder with bidirectional attention": layer.use_non_causal,
        f"heads of size {layer.head_size}, above {attention.MAX_HEAD_SIZE}": (
            layer.head_size > attention.MAX_HEAD_SIZE
        ),
    }
    for kind, present in kinds.items():
        if present:
            raise _refusal(kind)


def code_of(kv_cache_dtype: str) -> int:
    return attention.CODES.get(BYTE_CACHES.get(kv_cache_dtype, ""), 0)


def adapt(module: torch.nn.Module) -> None:
    """Our kernel keeps to chunks itself. vLLM's builder would cut every batch up in Python."""
    if type(module) is ChunkedLocalAttention:
        layer: ChunkedLocalAttention = module
        layer.attn_backend, layer.impl.chunk = PagedBackend, layer.attention_chunk_size


def _refusal(kind: str) -> Refusal:
    return Refusal(
        f"This model uses {kind}, which cpu-backend has no kernel for. Choose another model."
    )


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **options: object,
    ) -> None:
        if unknown := [name for name, value in options.items() if value is not None]:
            raise _refusal(f"attention with {', '.join(unknown)}")
        self._encodes = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._crosses = attn_type == AttentionType.ENCODER_DECODER
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self._code = code_of(kv_cache_dtype)
        self._window = sliding_window or 0
        self._soft_cap = float(logits_soft_cap or 0)
        self._alibi = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float)
        )
        self._sinks = sinks
        self.chunk = 0
        self._owns_cache = kv_sharing_target_layer_name is None

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self._sinks is not None:
            self._sinks = self._sinks.detach().float()

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: PagedMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM probes some models before there is a cache.
            return output.zero_()
        if self._encodes:
            assert key is not None and value is not None
            options = (self.scale, self._window, self._soft_cap, self._alibi)
            starts = attn_metadata.query_start_loc
            attention.encoder_attention(
                output, query, key, value, starts, *options, sinks=self._sinks
            )
            return output
        if self._owns_cache and key is not None:
            if not self._crosses and len(key) != len(query):
                raise ValueError("its keys have more heads than vLLM's cache was made for")
            slots = attn_metadata.slot_mapping[: key.shape[0]]
            attention.write_kv(key, value, kv_cache, slots, self._code)
        ahead = attn_metadata.ahead
        attention.paged_attention(
            output,
            query,
            kv_cache,
            *attn_metadata.paging,
            self.scale,
            window=self._window,
            soft_cap=self._soft_cap,
            alibi=self._alibi,
            sinks=self._sinks,
            ahead=ahead[: len(query)] if ahead is not None and layer.use_mm_prefix else None,
            cross=self._crosses,
            code=self._code,
            chunk=self.chunk,
        )
        return output


class PagedMetadataBuilder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        step = common_attn_metadata
        return PagedMetadata(
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            self.kv_cache_spec.block_size,
            _ahead(step),
        )


def _ahead(step: CommonAttentionMetadata) -> torch.Tensor | None:
    if not any((step.mm_req_doc_ranges or {}).values()):
        return None
    ahead = torch.zeros(step.num_actual_tokens, dtype=torch.int32)
    starts, lengths = step.query_start_loc.tolist(), step.seq_lens.tolist()
    for row, spans in step.mm_req_doc_ranges.items():
        own = ahead[starts[row] : starts[row + 1]]
        positions = torch.arange(lengths[row] - len(own), lengths[row], dtype=torch.int32)
        for first, last in spans:
            own += (last - positions).clamp(min=0) * (positions >= first)
    return ahead


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"  # Must be a member of vLLM's enumeration of backends.

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[PagedMetadataBuilder]:
        return PagedMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[MultipleOf]:
        return [MultipleOf(attention.BLOCK_MULTIPLE)]

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.dtype.itemsize > 1:
            return spec
        width = spec.head_size + spec.head_size_v + attention.SCALE_BYTES
        return replace(spec, dtype=torch.uint8, state_content_bytes=width)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)  # Layer, block, head, token, content.

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
