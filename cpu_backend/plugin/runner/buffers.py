"""The tensors that describe a batch. They never move, so one recording serves every batch."""

from dataclasses import dataclass, fields

import numpy as np
import torch

from cpu_backend.replay import MIN_TOKENS


def flat_view(tensor: torch.Tensor) -> memoryview:
    """A view for the per-token path: an item costs a tenth of NumPy's, a hundredth of PyTorch's."""
    return tensor.view(-1).numpy().data


@dataclass(frozen=True)
class BatchBuffers:
    """Each tensor has room for the largest batch, and a step uses its start."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    logits_indices: torch.Tensor
    slot_mappings: torch.Tensor
    """[KV cache groups, tokens]"""
    block_tables: tuple[torch.Tensor, ...]
    """A tensor [requests, blocks] for each KV cache group."""

    @classmethod
    def allocate(
        cls, max_tokens: int, max_reqs: int, max_logits: int, table_widths: list[int]
    ) -> "BatchBuffers":
        """Recording needs a few rows, however few the scheduler will use."""
        tokens, reqs, logits = (max(n, MIN_TOKENS) for n in (max_tokens, max_reqs, max_logits))
        return cls(
            input_ids=torch.zeros(tokens, dtype=torch.int64),
            positions=torch.zeros(tokens, dtype=torch.int64),
            query_start_loc=torch.zeros(reqs + 1, dtype=torch.int32),
            seq_lens=torch.zeros(reqs, dtype=torch.int32),
            logits_indices=torch.zeros(min(logits, tokens), dtype=torch.int32),
            slot_mappings=torch.zeros(len(table_widths), tokens, dtype=torch.int64),
            block_tables=tuple(torch.zeros(reqs, n, dtype=torch.int32) for n in table_widths),
        )

    def another(self, groups: slice = slice(None)) -> "BatchBuffers":
        """New buffers of the same sizes, for these KV cache groups."""
        widths = [table.shape[1] for table in self.block_tables[groups]]
        sizes = (len(self.input_ids), len(self.seq_lens), len(self.logits_indices))
        return self.allocate(*sizes, widths)

    def named(self) -> dict[str, torch.Tensor]:
        names = [field.name for field in fields(self) if field.name != "block_tables"]
        tables = {f"block_table {group}": table for group, table in enumerate(self.block_tables)}
        return {name: getattr(self, name) for name in names} | tables

    def fill_dummy(self) -> None:
        """Describe MIN_TOKENS requests of one token that write no KV. Any start of it is valid."""
        for tensor in self.named().values():
            tensor.zero_()
        self.slot_mappings.fill_(-1)
        self.seq_lens[:MIN_TOKENS] = 1
        self.query_start_loc[: MIN_TOKENS + 1] = torch.arange(MIN_TOKENS + 1)

    def fill_from(self, whole: "BatchBuffers", num_reqs: int, tokens: range) -> None:
        """Describe some `tokens` of another batch. A request may be cut in two."""
        count, part = len(tokens), slice(tokens.start, tokens.stop)
        self.input_ids[:count] = whole.input_ids[part]
        self.positions[:count] = whole.positions[part]
        self.slot_mappings[:, :count] = whole.slot_mappings[:, part]
        starts = whole.query_start_loc.numpy()[: num_reqs + 1]
        first = int(np.searchsorted(starts, tokens.start, "right")) - 1
        last = int(np.searchsorted(starts, tokens.stop, "left"))
        edges = starts[first : last + 1]
        self.query_start_loc.numpy()[: len(edges)] = np.clip(edges - tokens.start, 0, count)
        left_over = np.maximum(edges[1:] - tokens.stop, 0)
        self.seq_lens.numpy()[: last - first] = whole.seq_lens.numpy()[first:last] - left_over
        for own, table in zip(self.block_tables, whole.block_tables, strict=True):
            own[: last - first] = table[first:last]
