"""The requests of one step, laid out in the static buffers that the model reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.cpu.block_table import CPUBlockTables
from vllm.v1.worker.cpu.input_batch import InputBuffers
from vllm.v1.worker.cpu.states import CPURequestState


def _cells(tensor: torch.Tensor) -> memoryview:
    """A flat view of a tensor. Its items cost a tenth of NumPy's and a hundredth of PyTorch's."""
    return tensor.view(-1).numpy().data


@dataclass(frozen=True, slots=True)
class _CacheGroup:
    """The paging buffers of layers that share a block table."""

    block_size: int
    width: int
    counts_by_seat: memoryview
    blocks_by_seat: memoryview
    blocks_by_row: memoryview
    slots: memoryview

    def place(self, row: int, seat: int, positions: range, offset: int) -> None:
        """Copy a request's blocks to its row, and give each of its new tokens a cache slot."""
        size, blocks, slots = self.block_size, self.blocks_by_seat, self.slots
        source, target = seat * self.width, row * self.width
        used = self.counts_by_seat[seat]
        self.blocks_by_row[target : target + used] = blocks[source : source + used]
        for index, position in enumerate(positions, offset):
            slots[index] = blocks[source + position // size] * size + position % size


class Pick(NamedTuple):
    """A token of the batch whose logits are needed: each row's last, or those that meet drafts."""

    row: int
    place: int
    length: int
    """Of the request, up to and including this token."""


class Batch:
    """Refilled at every step.

    A request keeps one *seat* in vLLM's request tables for as long as it runs, and has a *row*
    in each batch that it joins. Decode steps are short and start with cold caches, so nothing
    on their path calls PyTorch or NumPy.
    """

    def __init__(
        self, states: CPURequestState, buffers: InputBuffers, tables: CPUBlockTables
    ) -> None:
        self.request_ids: list[str] = []
        self.seats: list[int] = []
        self.ready: list[bool] = []
        """Whether each row reaches its request's last known token, and so yields a new one."""
        self.picks: list[Pick] = []

        # Unlike vLLM's table, this one takes memory only as it fills.
        self._history = np.zeros((states.max_num_reqs, states.max_model_len + 1), np.int64)
        states.all_token_ids = torch.from_numpy(self._history)
        self._width = self._history.shape[1]
        self._tokens = _cells(states.all_token_ids)
        self._seat_of = states.req_id_to_index
        self._computed = _cells(states.num_computed_tokens)
        self._known = _cells(states.total_len)

        self._counting = _cells(torch.arange(self._width))
        self._lengths = _cells(buffers.seq_lens)
        self._starts = _cells(buffers.query_start_loc)
        self._input_ids = _cells(buffers.input_ids)
        self._positions = _cells(buffers.positions)
        self._groups = [
            _CacheGroup(size, by_seat.shape[1], *map(_cells, (counts, by_seat, by_row, slots)))
            for size, counts, by_seat, by_row, slots in zip(
                tables.block_sizes,
                tables.num_blocks,
                tables.block_tables,
                tables.input_block_tables,
                tables.slot_mappings,
                strict=True,
            )
        ]

    def fill(self, token_counts: dict[str, int], drafts: Mapping[str, list[int]]) -> None:
        """Lay out the next `token_counts[id]` tokens of each request, in that order.

        A request's drafts are the last of its tokens. The scheduler may pad them with -1.
        """
        self.request_ids, self.seats, self.ready, self.picks = list(token_counts), [], [], []
        start = 0
        for row, (request_id, count) in enumerate(token_counts.items()):
            seat = self._seat_of[request_id]
            first = self._computed[seat]
            length, stop, source = first + count, start + count, seat * self._width
            guesses = drafts.get(request_id, ())
            self.picks.append(Pick(row, stop - len(guesses) - 1, length - len(guesses)))
            for offset, token in enumerate(guesses, -len(guesses)):
                self._tokens[source + length + offset] = max(token, 0)
                if token >= 0:
                    self.picks.append(Pick(row, stop + offset, length + offset + 1))
            self._input_ids[start:stop] = self._tokens[source + first : source + length]
            self._positions[start:stop] = self._counting[first:length]
            self._lengths[row] = length
            self._starts[row + 1] = stop
            for group in self._groups:
                group.place(row, seat, range(first, length), start)
            self.seats.append(seat)
            self.ready.append(length >= self._known[seat])
            start = stop

    def append(self, seat: int, token: int) -> None:
        """Add a sampled token to a request's history."""
        known = self._known[seat]
        self._tokens[seat * self._width + known] = token
        self._known[seat] = known + 1

    def cap_positions(self, limit: int) -> None:
        """From now on, tokens past the first `limit` get the last position that the model has."""
        self._counting = _cells(torch.arange(self._width).clamp(max=limit - 1))

    def truncate(self, seat: int, length: int) -> None:
        """Forget a request's tokens after the first `length`."""
        self._known[seat] = min(self._known[seat], length)

    def known(self, seat: int) -> NDArray[np.int64]:
        """A request's prompt, and then its output."""
        return self._history[seat, : self._known[seat]]

    def context(self, pick: Pick) -> NDArray[np.int64]:
        """The tokens that a pick's logits follow, drafts included."""
        return self._history[self.seats[pick.row], : pick.length]

    def draft_after(self, pick: Pick) -> int:
        return self._tokens[self.seats[pick.row] * self._width + pick.length]

    def span(self, row: int) -> tuple[int, range]:
        """Where a row's tokens start in the batch, and their positions in the request."""
        start, length = self._starts[row], self._lengths[row]
        return start, range(length - (self._starts[row + 1] - start), length)

    def picked(self) -> torch.Tensor:
        """The place in the batch of each pick."""
        return torch.tensor([pick.place for pick in self.picks])
