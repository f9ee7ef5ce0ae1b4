"""Where drafts come from, and when they are made. The steps here are simulated."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.plugin.spec_decode import policy
from cpu_backend.plugin.spec_decode.costs import Costs
from cpu_backend.plugin.spec_decode.ngram import Text
from tests.kernels.support import examples

VOCABULARY = 262144


def text_of(tokens):
    text = Text(VOCABULARY)
    text.extend(tokens)
    return text


@examples(300)
@given(
    st.lists(st.sampled_from([0, 0xD800, VOCABULARY - 1]), min_size=1, max_size=20),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_the_longest_and_latest_repeat_is_found(tokens, least, more):
    repeats = [
        (length, end)
        for length in range(least, least + more + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    expected = max(repeats)[::-1] if repeats else None
    assert text_of(tokens).find_repeat(least, least + more) == expected


def test_a_guess_repeats_a_loop_and_stops_at_a_token_without_embedding():
    assert text_of([1, 2, 3, 1, 2]).guess(2, 4, 5).tokens == [3, 1, 2, 3, 1]
    assert text_of([1, 2, 3, 2**31 - 1, 1, 2]).guess(2, 4, 5).tokens == [3]


@pytest.mark.parametrize(
    ("since", "expected"),
    [([50], [7, 8]), ([7], [8, 9]), ([50, 6], [7, 8]), ([50, 51, 7], [8, 9]), ([50, 51], [])],
    ids=["replaced", "deleted", "inserted", "replaced by two", "not back yet"],
)
def test_a_guess_takes_up_a_copy_after_an_edit(since, expected):
    assert text_of([*range(1, 12), *range(1, 6), *since]).guess(2, 4, 2).tokens == expected


def bound_by_memory(tokens):
    return max(1 + tokens / 50, tokens / 8)


def bound_by_arithmetic(tokens):
    return 0.2 + tokens


def speed_up(chances, seconds=bound_by_memory, requests=1, drafter_seconds=0.3, noise=0.0, seed=0):
    """Of a run in which each step's drafts are right with one of `chances`."""
    luck, costs = random.Random(seed), Costs(requests, 0.3)
    stats = {req_index: policy.AcceptanceStats() for req_index in range(requests)}
    tokens, spent, drafts = 0, 0.0, {}
    for chance in chances:
        count = sum(map(len, drafts.values()))
        step = seconds(requests + count)
        costs.learn_step(requests, count, step * luck.uniform(1 - noise, 1 + noise))
        for req_index, own in stats.items():
            sampled = [5] * len(drafts.get(req_index, ())) + [5]
            wrong = next((i for i in range(len(sampled)) if luck.random() >= chance), None)
            sampled = sampled if wrong is None else [*sampled[:wrong], 6]
            own.learn(sampled)
            tokens += len(sampled)
        room = dict.fromkeys(stats, 0 if costs.needs_plain_step else 10)
        steps = policy.run_drafter(
            lambda so_far: dict.fromkeys(so_far, (5, 0.8)), costs, stats, room, requests, 64
        )
        costs.learn_drafter_step(requests, drafter_seconds * bool(steps))
        drafts = policy.choose(stats, costs, requests, steps * costs.drafter_step, 64)
        spent += step + steps * drafter_seconds
    return tokens / spent * seconds(requests) / requests


@pytest.mark.parametrize("noise", [0, 0.3])
def test_good_drafts_pay_and_bad_ones_cost_little(noise):
    assert speed_up([0.9] * 1000, noise=noise) > 1.65
    assert speed_up([0] * 96, noise=noise) > 0.97
    assert speed_up([0] * 1000, noise=noise) > 0.985


def test_drafting_resumes_after_a_bad_stretch():
    assert speed_up([0] * 100 + [0.9] * 400) > 1.4


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("requests", [1, 4, 16])
def test_steps_that_are_bound_by_arithmetic_lose_little(requests, noise):
    slow = {"requests": requests, "drafter_seconds": 0.6 * requests, "noise": noise}
    for seed in range(5):
        assert speed_up([0.9] * 1000, bound_by_arithmetic, **slow, seed=seed) > 0.97


def test_the_cost_of_drafts_is_learned_though_the_machine_changes_its_speed():
    luck, costs = random.Random(0), Costs(1, 0)
    for step in range(600):
        drafts, pace = luck.choice([0, 1, 2, 4, 7]), 1 + 0.6 * (step // 70 % 2)
        costs.learn_step(1, drafts, pace * (1 + 0.4 * drafts))
    assert [costs.of(n) for n in (1, 7)] == pytest.approx([1.4, 3.8], rel=0.1)


def test_the_likeliest_drafts_get_the_budget():
    stats = {
        key: policy.AcceptanceStats(policy.Guess([1, 2, 3], [confidence] * 3))
        for key, confidence in ((7, 0.95), (8, 0.8), (9, 0.01))
    }
    assert policy.choose(stats, Costs(3, 0), 3, 0, budget=4) == {7: [1, 2, 3], 8: [1]}
