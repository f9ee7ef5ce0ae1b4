"""Kernels with a state, run in steps, against PyTorch on the whole sequence."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import ssm
from tests.kernels.support import assert_rounded, dtypes, examples, padded, seeds

pytestmark = pytest.mark.usefixtures("variant")

BLOCK, WIDTH = 8, 5
# For each request, its tokens in the first step and in the second.
requests = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=3)


def in_two_steps(kernel, sequences, cuts, state_values):
    """`sequences[i]` has the inputs of request i. Returns each request's results."""
    table = torch.randperm(len(cuts) * WIDTH).view(-1, WIDTH).int()
    states = torch.full((table.numel(), state_values + 1), torch.nan)
    results = []
    for spans in ([(0, a) for a, _ in cuts], [(a, a + b) for a, b in cuts]):
        parts = [[x[a:b] for x in each] for each, (a, b) in zip(sequences, spans, strict=True)]
        counts = [b - a for a, b in spans]
        starts, lengths = list(accumulate(counts, initial=0)), [b for _, b in spans]
        paging = (table, torch.tensor(starts).int(), torch.tensor(lengths).int(), BLOCK, None, None)
        inputs = map(torch.cat, zip(*parts, strict=True))
        results.append(kernel(inputs, (states, *paging)).split(counts))
    return map(torch.cat, zip(*results, strict=True))


@examples(50)
@given(
    cuts=requests,
    channels=st.integers(1, 40) | st.just(300),
    taps=st.integers(1, 4),
    dtype=dtypes,
    seed=seeds,
)
def test_convolution(cuts, channels, taps, dtype, seed):
    torch.manual_seed(seed)
    weight, bias = torch.randn(taps, channels), torch.randn(channels)
    sequences = [[padded((sum(cut), channels), dtype)] for cut in cuts]

    def kernel(inputs, state):
        return ssm.convolve(*inputs, weight, bias, *state)

    results = in_two_steps(kernel, sequences, cuts, (taps - 1) * channels)
    for (x,), result in zip(sequences, results, strict=True):
        line = torch.nn.functional.pad(x.double().T, (taps, 0))
        exact = torch.conv1d(line, weight.T[:, None].double(), bias.double(), groups=channels)
        assert_rounded(result, exact.T[1:])


@examples(50)
@given(
    cuts=requests,
    groups=st.integers(1, 2),
    keys=st.integers(1, 20),
    values=st.integers(1, 70),
    delta_rule=st.booleans(),
    dtype=dtypes,
    seed=seeds,
)
def test_recurrence(cuts, groups, keys, values, delta_rule, dtype, seed):
    torch.manual_seed(seed)
    heads = 2 * groups

    def sequence(tokens):
        query, key = (padded((tokens, groups, keys), dtype) / keys**0.5 for _ in range(2))
        return query, key, padded((tokens, heads, values), dtype), *torch.rand(2, tokens, heads)

    def kernel(inputs, state):
        return ssm.recur(*inputs, delta_rule, *state)

    sequences = [sequence(sum(cut)) for cut in cuts]
    results = in_two_steps(kernel, sequences, cuts, heads * keys * values)
    for inputs, result in zip(sequences, results, strict=True):
        state = torch.zeros(heads, keys, values, dtype=torch.float64)
        for *token, out in zip(*(x.double() for x in inputs), result, strict=True):
            query, key = (x.repeat_interleave(2, 0)[:, None] for x in token[:2])
            value, decay, gain = token[2][:, None], *(x[:, None, None] for x in token[3:])
            state = state * decay
            state = state + key.mT * gain * (value - delta_rule * key @ state)
            assert_rounded(out, (query @ state)[:, 0], slack=5e-5)


@examples(50)
@given(
    cuts=requests, channels=st.integers(1, 70), size=st.integers(1, 17), dtype=dtypes, seed=seeds
)
def test_selective_scan(cuts, channels, size, dtype, seed):
    torch.manual_seed(seed)
    rates = -4 * torch.rand(size, channels)

    def sequence(tokens):
        query, key = (padded((tokens, size), dtype) / size**0.5 for _ in range(2))
        return padded((tokens, channels), dtype), torch.rand(tokens, channels), query, key

    def kernel(inputs, state):
        return ssm.selective_scan(*inputs, rates, *state)

    sequences = [sequence(sum(cut)) for cut in cuts]
    results = in_two_steps(kernel, sequences, cuts, channels * size)
    for inputs, result in zip(sequences, results, strict=True):
        state = torch.zeros(size, channels, dtype=torch.float64)
        for x, time, query, key, out in zip(*(x.double() for x in inputs), result, strict=True):
            state = (time * rates).exp() * state + key[:, None] * time * x
            assert_rounded(out, query @ state, slack=5e-5)


@pytest.mark.parametrize(("block", "length"), [(2, 1), (-1, 1), (0, 9), (0, 0)])
def test_a_state_out_of_range_raises(block, length):
    paging = [torch.tensor(each).int() for each in ([[block]], [0, 1], [length])]
    with pytest.raises(ValueError, match="out of range"):
        ssm.convolve(
            torch.ones(1, 4), torch.ones(2, 4), None, torch.ones(2, 4), *paging, 8, None, None
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["convolve", "recur", "selective_scan"])
def test_drafts_get_the_states_of_single_steps_and_leave_the_cache_alone(name, dtype):
    torch.manual_seed(0)
    inputs, constants, values = {
        "convolve": ([torch.randn(5, 70)], [torch.randn(4, 70), None], 210),
        "recur": (
            [*torch.randn(2, 5, 1, 3), torch.randn(5, 2, 70), *torch.rand(2, 5, 2)],
            [True],
            420,
        ),
        "selective_scan": (
            [*torch.rand(2, 5, 70), *torch.randn(2, 5, 3)],
            [-torch.rand(3, 70)],
            210,
        ),
    }[name]

    def run(span, states, *drafts):
        paging = [torch.tensor(x).int() for x in ([[0]], [0, len(span)], [span.stop])]
        own = (each[span.start : span.stop] for each in inputs)
        return getattr(ssm, name)(*own, *constants, states, *paging, BLOCK, *drafts)

    states, results, history = torch.zeros(1, values, dtype=dtype), [], []
    for token in range(5):
        results.append(run(range(token, token + 1), states, None, None))
        history.append(states[0].clone())
    pool = torch.zeros(4, values, dtype=dtype)
    verified = run(range(4), states, pool, torch.tensor([[-1, 1, 3]]).int())
    assert torch.equal(torch.cat((states, pool[1:])), torch.stack(history[:4]))
    drafted = run(range(4, 5), states, pool, torch.tensor([[3, 3, 1]]).int())
    assert torch.equal(torch.cat((verified, drafted)), torch.cat(results))
    assert torch.equal(states[0], history[0]) and torch.equal(pool[3], history[4])
    for rows in ([-1, 3, 2], [4, 0, 1], [-1, -1, 1], [-1, 0, 3]):
        with pytest.raises(ValueError, match="out of range"):
            run(range(2), states, pool, torch.tensor([rows]).int())
