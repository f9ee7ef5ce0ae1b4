"""The requests of one step, laid out in the static buffers that the model reads."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu import input_batch as vllm_batch
from vllm.v1.worker.cpu.block_table import CPUBlockTables
from vllm.v1.worker.cpu.states import CPURequestState

from cpu_backend.plugin.runner.buffers import BatchBuffers, flat_view
from cpu_backend.plugin.runner.failures import Errors


class RequestStates(CPURequestState):
    """vLLM's table of running requests. Its token ids take memory only as they are written."""

    def __init__(self, max_reqs: int, max_model_len: int, max_tokens: int, vocab_size: int) -> None:
        super().__init__(max_reqs, 0, max_tokens, vocab_size, torch.device("cpu"))
        self.max_model_len = max_model_len
        self.all_token_ids = torch.from_numpy(np.zeros((max_reqs, max_model_len + 1), np.int64))

    def add_request(self, *, max_tokens: int, **request: object) -> None:
        """vLLM keeps max_tokens as an int32, and lets `vllm.LLM` ask for any number."""
        super().add_request(max_tokens=min(max_tokens, self.max_model_len), **request)


@dataclass(frozen=True, slots=True)
class _CacheGroup:
    """The paging tables of the layers that share a block table."""

    block_size: int
    width: int
    num_blocks: memoryview
    blocks_by_req_index: memoryview
    blocks_by_row: memoryview
    slot_mapping: memoryview

    def place(self, row: int, req_index: int, positions: range, offset: int) -> None:
        """Copy a request's blocks to its row, and give each of its new tokens a cache slot."""
        size, blocks, slots = self.block_size, self.blocks_by_req_index, self.slot_mapping
        source, target = req_index * self.width, row * self.width
        used = self.num_blocks[req_index]
        self.blocks_by_row[target : target + used] = blocks[source : source + used]
        for index, position in enumerate(positions, offset):
            slots[index] = blocks[source + position // size] * size + position % size


class InputBatch:
    """The runner refills this at every step.

    A request keeps one `req_index` in vLLM's tables for as long as it runs, and has a row in each
    batch that it joins. Decode steps are short and start with cold caches, so nothing on their
    path calls PyTorch or NumPy.
    """

    def __init__(self, states: RequestStates, tables: CPUBlockTables, buffers: BatchBuffers):
        self.states, self.buffers = states, buffers
        self.num_tokens = 0
        self.req_ids: list[str] = []
        self.req_indices: list[int] = []
        self.ready: list[bool] = []
        """Whether each row reaches its request's last known token, and so yields a new one."""
        self.logits_indices: list[int] = []
        """The tokens whose logits are needed: the last of each row, and those before drafts."""
        self.logits_rows: list[int] = []
        self.logits_lengths: list[int] = []
        """For each of those tokens, the length of its request up to and including it."""
        self.received: IntermediateTensors | None = None
        """What the pipeline rank before this one has computed."""
        self.needs_python = False
        """A feature sets this if the recording does not cover what the model must do now."""
        self.is_drafting = False
        """Whether this is a drafter's batch, and no step of the scheduler's."""
        self.errors: Errors = {}
        """The requests whose inputs could not be prepared in this step."""

        self._token_table = states.all_token_ids.numpy()
        self._width = self._token_table.shape[1]
        self._tokens = flat_view(states.all_token_ids)
        self._num_computed = flat_view(states.num_computed_tokens)
        self._num_known = flat_view(states.total_len)
        self._all_positions = flat_view(torch.arange(self._width))

        self._seq_lens = flat_view(buffers.seq_lens)
        self._query_start_loc = flat_view(buffers.query_start_loc)
        self._input_ids = flat_view(buffers.input_ids)
        self._positions = flat_view(buffers.positions)
        self._groups = [
            _CacheGroup(size, source.shape[1], *map(flat_view, (counts, source, target, slots)))
            for size, counts, source, target, slots in zip(
                tables.block_sizes,
                tables.num_blocks,
                tables.block_tables,
                buffers.block_tables,
                buffers.slot_mappings,
                strict=True,
            )
        ]

    def set_num_computed(self, req_ids: list[str], counts: list[int]) -> None:
        for req_id, count in zip(req_ids, counts, strict=True):
            self._num_computed[self.states.req_id_to_index[req_id]] = count

    def fill(
        self, scheduled: SchedulerOutput, received: IntermediateTensors | None
    ) -> "InputBatch":
        """Lay out the scheduled tokens of each request. Its drafts are the last of them."""
        self._clear()
        self.received = received
        for req_id, count in scheduled.num_scheduled_tokens.items():
            req_index = self.states.req_id_to_index[req_id]
            first = self._num_computed[req_index]
            drafts = scheduled.scheduled_spec_decode_tokens.get(req_id, ())
            for position, token in enumerate(drafts, first + count - len(drafts)):
                self.put_draft(req_index, position, token)
            self._add_row(req_id, req_index, range(first, first + count), 1 + len(drafts))
        return self

    def fill_for_drafter(self, lengths: Mapping[int, int]) -> None:
        """Lay out one token for each req_index: the last of so many, drafts included."""
        self._clear()
        self.is_drafting = True
        for req_index, length in lengths.items():
            req_id = self.states.index_to_req_id[req_index]
            self._add_row(req_id, req_index, range(length - 1, length), 1)

    def _clear(self) -> None:
        self.req_ids, self.req_indices, self.ready = [], [], []
        self.logits_indices, self.logits_rows, self.logits_lengths = [], [], []
        self.num_tokens, self.needs_python, self.is_drafting = 0, False, False

    def _add_row(self, req_id: str, req_index: int, positions: range, num_logits: int) -> None:
        row, start, source = len(self.req_ids), self.num_tokens, req_index * self._width
        first, length = positions.start, positions.stop
        self.num_tokens = stop = start + len(positions)
        for behind in reversed(range(num_logits)):
            self.logits_rows.append(row)
            self.logits_indices.append(stop - behind - 1)
            self.logits_lengths.append(length - behind)
        self._input_ids[start:stop] = self._tokens[source + first : source + length]
        self._positions[start:stop] = self._all_positions[first:length]
        self._seq_lens[row] = length
        self._query_start_loc[row + 1] = stop
        for group in self._groups:
            group.place(row, req_index, positions, start)
        self.req_ids.append(req_id)
        self.req_indices.append(req_index)
        self.ready.append(length >= self._num_known[req_index])

    def span(self, row: int) -> tuple[int, range]:
        """Where a row's tokens start in the batch, and their positions in the request."""
        start, length = self._query_start_loc[row], self._seq_lens[row]
        return start, range(length - (self._query_start_loc[row + 1] - start), length)

    def known_tokens(self, req_index: int) -> NDArray[np.int64]:
        """A request's prompt, and then its output."""
        return self._token_table[req_index, : self._num_known[req_index]]

    def first_tokens(self, req_index: int, length: int) -> NDArray[np.int64]:
        """As known_tokens(), but this step's drafts follow the output."""
        return self._token_table[req_index, :length]

    def token_at(self, req_index: int, position: int) -> int:
        return self._tokens[req_index * self._width + position]

    def num_known(self, req_index: int) -> int:
        return self._num_known[req_index]

    def known_from(self, req_index: int, position: int) -> memoryview:
        """As known_tokens()[position:], without NumPy."""
        source = req_index * self._width
        return self._tokens[source + position : source + self._num_known[req_index]]

    def put_draft(self, req_index: int, position: int, token: int) -> None:
        self._tokens[req_index * self._width + position] = token

    def append(self, req_index: int, token: int) -> None:
        """Add a sampled token to a request's output."""
        known = self._num_known[req_index]
        self._tokens[req_index * self._width + known] = token
        self._num_known[req_index] = known + 1

    def truncate(self, req_index: int, length: int) -> None:
        """Forget a request's tokens after the first `length`."""
        self._num_known[req_index] = min(self._num_known[req_index], length)

    def cap_positions(self, limit: int) -> None:
        """From now on, tokens past the first `limit` get the last position that the model has."""
        self._all_positions = flat_view(torch.arange(self._width).clamp(max=limit - 1))

    def to_vllm(self, rows: range | None = None) -> vllm_batch.InputBatch:
        """Some rows, or all, in the form that vLLM's helpers take. This costs about 0.1 ms."""
        rows = rows or range(len(self.req_ids))
        part, buffers = slice(rows.start, rows.stop), self.buffers
        starts = buffers.query_start_loc[rows.start : rows.stop + 1]
        tokens = slice(int(starts[0]), int(starts[-1]))
        starts, seq_lens = starts - tokens.start, buffers.seq_lens[part]
        req_indices = np.array(self.req_indices[part], np.intp)
        counts = np.diff(starts.numpy())
        computed, prefill_lens = seq_lens.numpy() - counts, self.states.prefill_len_np[req_indices]
        is_prefilling = computed < prefill_lens
        logit_starts = torch.arange(len(rows) + 1, dtype=torch.int32)
        return vllm_batch.InputBatch(
            req_ids=self.req_ids[part],
            num_reqs=len(rows),
            num_reqs_after_padding=len(rows),
            idx_mapping=torch.from_numpy(req_indices),
            idx_mapping_np=req_indices,
            expanded_idx_mapping=torch.from_numpy(req_indices),
            expanded_local_pos=torch.zeros_like(seq_lens),
            num_scheduled_tokens=counts,
            num_tokens=tokens.stop - tokens.start,
            num_tokens_after_padding=tokens.stop - tokens.start,
            query_start_loc=starts,
            query_start_loc_np=starts.numpy(),
            seq_lens=seq_lens,
            seq_lens_cpu_upper_bound=seq_lens,
            num_computed_tokens_np=computed,
            prefill_len_np=prefill_lens,
            num_computed_prefill_tokens_np=np.minimum(computed, prefill_lens),
            is_prefilling_np=is_prefilling,
            has_prefill=bool(is_prefilling.any()),
            decode_graph_eligible=False,
            max_seq_len_np=self.states.max_seq_len[req_indices],
            input_ids=buffers.input_ids[tokens],
            positions=buffers.positions[tokens],
            is_padding=torch.zeros(tokens.stop - tokens.start, dtype=torch.bool),
            logits_indices=starts[1:] - 1,
            cu_num_logits=logit_starts,
            cu_num_logits_np=logit_starts.numpy(),
            has_structured_output_reqs=False,
            prompt_lens=None,
        )
