"""Drafts by `ngram`: what followed the request's last tokens when they came before."""

import numpy as np
from numpy.typing import NDArray

from cpu_backend.plugin.runner.input_batch import InputBatch
from cpu_backend.plugin.spec_decode.policy import Drafts


def find_repeat(tokens: NDArray[np.int64], least: int, most: int) -> tuple[int, int] | None:
    """The end and the length of the longest earlier copy of the last tokens: the latest such."""
    ends = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
    found = None
    for length in range(1, min(most, len(tokens)) + 1):
        ends = ends[(ends >= length) & (tokens[ends - length] == tokens[-length])]
        if not len(ends):
            break
        found = (int(ends[-1]), length) if length >= least else None
    return found


class NgramDrafter:
    def __init__(self, batch: InputBatch, least: int, most: int) -> None:
        self._batch, self._least, self._most = batch, least, most
        self._repeats: dict[int, tuple[int, int] | None] = {}

    def catch_up_seconds(self, req_index: int) -> float:
        return 0.0

    def step_seconds(self, requests: int) -> float:
        return 0.0

    def extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        found = {}
        for req_index, so_far in drafts.items():
            known = self._batch.known_tokens(req_index)
            if not so_far:
                self._repeats[req_index] = find_repeat(known, self._least, self._most)
            if repeat := self._repeats[req_index]:
                # A match that overlaps the drafts repeats them. A longer match is likelier to hold.
                place, length = (each + len(so_far) for each in repeat)
                token = known[place] if place < len(known) else so_far[place - len(known)]
                found[req_index] = int(token), length / (length + 1)
        return found
