"""Where drafts come from, and when they are made."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.plugin.runner.buffers import BatchBuffers
from cpu_backend.plugin.spec_decode import costs, policy
from cpu_backend.plugin.spec_decode.costs import Costs
from cpu_backend.plugin.spec_decode.ngram import find_repeat
from tests.kernels.support import examples

# Bound by memory up to 4 tokens, and by arithmetic from 16.
COSTS = Costs((1, 4, 16), (100, 105, 160))


@examples(300)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(1, 3), st.integers(0, 3))
def test_the_longest_and_latest_repeat_is_found(tokens, least, more):
    repeats = [
        (length, end)
        for length in range(least, least + more + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = max(repeats)[::-1] if repeats else None
    assert find_repeat(np.array(tokens), least, least + more) == expected


class Drafter:
    def __init__(self, behind=0):
        self.seconds, self.behind = 0, behind

    def catch_up_seconds(self, req_index):
        return self.behind

    def step_seconds(self, requests):
        return 8

    def extend(self, drafts):
        self.seconds += 8
        return dict.fromkeys(drafts, (5, 0.8))


def speed_up(chances, requests=1):
    """Of a run in which each step's drafts are accepted with one of `chances`."""
    luck, drafter, tokens = random.Random(0), Drafter(), 0
    stats = {req_index: policy.AcceptanceStats() for req_index in range(requests)}
    for chance in chances:
        drafts = policy.propose(drafter, COSTS, stats, dict.fromkeys(stats, 99), requests, 6)
        drafter.seconds += COSTS(requests + sum(map(len, drafts.values())))
        for req_index, draft in drafts.items():
            accepted = next((i for i in range(len(draft)) if luck.random() >= chance), len(draft))
            stats[req_index].learn(accepted)
            tokens += 1 + accepted
    return tokens / drafter.seconds * COSTS(requests) / requests


def test_good_drafts_pay_and_bad_ones_cost_little():
    assert speed_up([0.8] * 1000) > 2.2
    assert speed_up([0] * 96) > 0.95
    assert speed_up([0] * 1000) > 0.975


def test_drafting_resumes_after_a_bad_stretch():
    assert speed_up([0] * 100 + [0.9] * 200) > 2


def test_a_batch_that_is_bound_by_arithmetic_gets_no_drafts():
    assert speed_up([0.9] * 20, requests=16) == pytest.approx(1)


@pytest.mark.parametrize(("behind", "room", "most"), [(500, 100, 6), (500, 3, 0), (0, 2, 2)])
def test_drafts_heed_what_is_left_of_a_request(behind, room, most):
    (draft,) = policy.propose(
        Drafter(behind), COSTS, {0: policy.AcceptanceStats()}, {0: room}, 1, 6
    ).values()
    assert min(most, 2) <= len(draft) <= most


def test_costs_are_the_fastest_runs_and_never_fall_with_the_count(monkeypatch):
    """The first step is slowed by cold caches, and one token is slower than four throughout."""
    now, durations = [0.0], iter([90, 4, 9, 5, 7, 8, 6, 3, 12])

    def backbone(count):
        now[0] += next(durations)

    buffers = BatchBuffers.allocate(32, 1, 32, [1])
    graph = SimpleNamespace(buffers=buffers, max_logits=32, backbone=backbone, head=len)
    monkeypatch.setattr(costs, "perf_counter", lambda: now[0])
    measured = costs.measure(graph, 100)
    assert measured == Costs((1, 4, 16), (3, 3, 8))
    assert (measured(10), measured(32)) == (5.5, 16)
    assert buffers.slot_mappings.max() == -1
