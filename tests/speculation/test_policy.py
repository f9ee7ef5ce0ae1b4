"""Where drafts come from, and when they are made."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.plugin.speculation import policy
from cpu_backend.plugin.speculation.costs import Costs
from cpu_backend.plugin.speculation.lookup import find_repeat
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

    def catch_up_seconds(self, seat):
        return self.behind

    def step_seconds(self, requests):
        return 8

    def extend(self, drafts):
        self.seconds += 8
        return dict.fromkeys(drafts, (5, 0.8))


def speed_up(chances, requests=1):
    """Of a run in which each step's drafts are accepted with one of `chances`."""
    luck, drafter, tokens = random.Random(0), Drafter(), 0
    trusts = {seat: policy.Trust() for seat in range(requests)}
    for chance in chances:
        drafts = policy.propose(drafter, COSTS, trusts, dict.fromkeys(trusts, 99), requests, 6)
        drafter.seconds += COSTS(requests + sum(map(len, drafts.values())))
        for seat, draft in drafts.items():
            accepted = next((i for i in range(len(draft)) if luck.random() >= chance), len(draft))
            trusts[seat].learn(accepted)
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
    (draft,) = policy.propose(Drafter(behind), COSTS, {0: policy.Trust()}, {0: room}, 1, 6).values()
    assert min(most, 2) <= len(draft) <= most
