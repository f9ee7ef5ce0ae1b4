"""Routing, the products of the chosen matrices, and LoRA's products."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import linear, moe
from cpu_backend.kernels.lora import adapt
from tests.kernels.support import assert_rounded, dtypes, examples, padded, seeds, threads

pytestmark = pytest.mark.usefixtures("variant")


@examples(60)
@given(
    rows=st.integers(0, 9),
    groups=st.integers(1, 4),
    size=st.integers(3, 20),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=seeds,
)
def test_routing(rows, groups, size, flags, seed):
    torch.manual_seed(seed)
    sigmoid, renormalize, biased = flags
    logits, kept = padded((rows, groups * size), torch.float32), (groups + 1) // 2
    bias = torch.randn(groups * size) / 4 if biased else None
    weights, ids = moe.route(logits, 3, renormalize, sigmoid, bias, groups, kept, 2.5)

    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(-1)
    merits = (scores + bias if biased else scores).view(rows, groups, size).clone()
    ranking = merits.topk(2 if biased else 1).values.sum(-1).argsort(descending=True)
    merits[torch.arange(rows)[:, None], ranking[:, kept:]] = -torch.inf
    best = merits.flatten(1).topk(3).indices
    shares = scores.gather(1, best)
    assert torch.equal(ids.long(), best)
    assert_rounded(weights, 2.5 * shares / (shares.sum(-1, keepdim=True) if renormalize else 1))


def test_nan_logits_still_choose_real_and_different_experts():
    _, ids = moe.route(torch.full((1, 40), torch.nan), 4, True)
    assert ids.tolist() == [[0, 1, 2, 3]]


@examples(30)
@given(rows=st.integers(0, 5), width=st.integers(1, 70), dtype=dtypes, seed=seeds)
def test_mixing(rows, width, dtype, seed):
    torch.manual_seed(seed)
    results, weights = padded((rows, 3, width), dtype), torch.rand(rows, 3)
    exact = (results.double() * weights[..., None]).sum(1)
    assert_rounded(moe.mix(results, weights), exact)


@examples(60)
@given(
    rows=st.integers(0, 5) | st.just(150),
    outputs=st.integers(1, 90),
    inputs=st.integers(1, 140),
    dtype=dtypes,
    bits=st.sampled_from([None, 8, 4]),
    biased=st.booleans(),
    seed=seeds,
)
def test_grouped_products_equal_plain_ones(rows, outputs, inputs, dtype, bits, biased, seed):
    torch.manual_seed(seed)
    stack, ids = torch.randn(4, outputs, inputs).to(dtype), torch.randint(4, (rows, 2))
    x, bias = padded((rows, 2, inputs), dtype), torch.randn(4, outputs).to(dtype)
    out = linear.grouped_linear(x, ids, linear.pack(stack, bits), bias if biased else None)
    for number, matrix in enumerate(stack):
        chosen, offsets = ids == number, bias[number] if biased else None
        plain = linear.linear(x[chosen], linear.pack(matrix, bits), offsets, torch.float32)
        assert_rounded(out[chosen], plain.double(), slack=1e-4)


def test_grouped_products_match_pytorch_on_any_team():
    stack, ids, x = torch.randn(5, 300, 70), torch.randint(5, (40, 2)), torch.randn(40, 2, 70)
    packed = linear.pack(stack)
    out = linear.grouped_linear(x, ids, packed)
    assert_rounded(out, torch.einsum("tkoi,tki->tko", stack[ids].double(), x.double()), 1e-4)
    assert torch.equal(linear.unpack(packed, torch.float32), stack)
    for nodes in ([0], [0] * 9 + [1] * 8):
        with threads(nodes):
            assert torch.equal(linear.grouped_linear(x, ids, packed), out)


@examples(40)
@given(
    rows=st.integers(0, 9),
    outputs=st.integers(1, 40),
    inputs=st.integers(1, 70),
    dtype=dtypes,
    add=st.booleans(),
    seed=seeds,
)
def test_adapters(rows, outputs, inputs, dtype, add, seed):
    torch.manual_seed(seed)
    weights, ids = padded((3, 2, outputs, inputs), dtype), torch.randint(-1, 3, (rows,))
    experts = torch.randint(2, (rows,)) if seed % 2 else None
    chosen = weights[ids, 0 if experts is None else experts].double()
    x, out = padded((rows, inputs), dtype), padded((rows, outputs), dtype)
    products = torch.einsum("toi,ti->to", chosen, x.double()) * (ids >= 0)[:, None]
    exact = out.double() * add + 0.5 * products
    adapt(out, x, ids, weights, add, 0.5, experts)
    assert_rounded(out, exact, slack=2e-5)


def test_bad_arguments_raise():
    stack, x = torch.randn(2, 8, 8), torch.randn(1, 1, 8)
    for number in (-1, 2):
        with pytest.raises(ValueError, match="outside the stack"):
            linear.grouped_linear(x, torch.tensor([[number]]), linear.pack(stack))
    for slot, expert in torch.tensor([[[2], [0]], [[0], [1]], [[0], [-1]]]):
        with pytest.raises(ValueError, match="outside the stack"):
            adapt(torch.empty(1, 8), x[0], slot, stack[:, None], False, experts=expert)
    with pytest.raises(ValueError, match="fewer experts"):
        moe.route(torch.randn(1, 8), 3, False, groups=4)
