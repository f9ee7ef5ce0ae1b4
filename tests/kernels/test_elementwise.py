import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import native, norm, pointwise, rotary
from tests.kernels.support import FLOATS, assert_rounded, dtypes, examples, padded, seeds

pytestmark = pytest.mark.usefixtures("variant")

widths = st.integers(1, 70) | st.sampled_from([1024, 1025, 2500])
shapes = st.builds(lambda lead, w: (*lead, w), st.lists(st.integers(0, 9), max_size=3), widths)

REFERENCES = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


@examples(60)
@given(shapes, dtypes, st.none() | dtypes, seeds)
def test_norms(shape, dtype, weight_dtype, seed):
    torch.manual_seed(seed)
    x, residual, width = padded(shape, dtype).add_(1), padded(shape, dtype), shape[-1:]
    weight, bias = (weight_dtype and torch.randn(width).to(weight_dtype) for _ in range(2))
    w, b = (None if v is None else v.double() for v in (weight, bias))
    assert_rounded(norm.rms_norm(x, weight, 1e-5), F.rms_norm(x.double(), width, w, 1e-5))
    exact = F.layer_norm(x.double(), width, w, b, 1e-3)
    assert_rounded(norm.layer_norm(x, weight, bias, 1e-3), exact, slack=2e-5)
    out, total = norm.add_rms_norm(x, residual, weight, 1e-5)
    assert torch.equal(total, x + residual)
    assert_rounded(out, F.rms_norm(total.double(), width, w, 1e-5))


@examples(60)
@given(shapes, dtypes, st.sampled_from(pointwise.ACTIVATIONS), seeds)
def test_activations(shape, dtype, kind, seed):
    torch.manual_seed(seed)
    x = padded((*shape[:-1], 2 * shape[-1]), dtype).mul_(4)
    assert_rounded(pointwise.activation(x, kind), REFERENCES[kind](x.double()))
    gate, up = x.double().chunk(2, -1)
    assert_rounded(pointwise.gated_activation(x, kind), REFERENCES[kind](gate) * up, slack=2e-5)


@pytest.mark.parametrize("kind", pointwise.ACTIVATIONS)
def test_activations_far_from_zero(kind):
    x = torch.tensor([-1e18, -1e4, -100, -88.5, -1e-30, 0, 1e-30, 88.5, 100, 1e4, 1e18, torch.nan])
    assert_rounded(pointwise.activation(x, kind), REFERENCES[kind](x.double()))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_conversions_are_those_of_pytorch(dtype):
    def convert(x, to):
        out = torch.empty_like(x, dtype=to)
        native.launch(pointwise.op("copy", out, x))
        return out

    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(convert(every, torch.float32), every.float(), **exactly)
    ties = (every[1:].float() / 2 + every[:-1].float() / 2).view(torch.int32)
    near = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    floats = torch.cat([near, torch.tensor([65519.9, 65520, 1e9, 3.4e38, -3.4e38, 1e-40])])
    torch.testing.assert_close(convert(floats, dtype), floats.to(dtype), **exactly)


@examples(60)
@given(st.integers(0, 9), st.integers(1, 4), st.integers(1, 40), st.integers(0, 9), st.data())
def test_rotary(tokens, heads, half, rest, data):
    dtype, table_dtype, neox, seed = map(data.draw, (dtypes, dtypes, st.booleans(), seeds))
    torch.manual_seed(seed)
    x, positions = padded((tokens, heads, 2 * half + rest), dtype), torch.randint(50, (tokens,))
    angles = 7 * torch.rand(50, half)
    table = torch.cat([angles.cos(), angles.sin()], 1).to(table_dtype)
    first = torch.arange(half) * (1 if neox else 2)
    second = first + (half if neox else 1)
    exact = x.double()
    turn = torch.complex(*table[positions, None].double().chunk(2, -1))
    turned = torch.complex(exact[..., first], exact[..., second]) * turn
    exact[..., first], exact[..., second] = turned.real, turned.imag
    assert_rounded(rotary.rotated(x, positions, table, neox), exact)
    rotary.rotate_(x, positions, table, neox)
    assert_rounded(x, exact)


def test_bad_arguments_raise():
    x, table, at = torch.randn(2, 3, 8), torch.randn(5, 8), torch.tensor([0, 1])
    for message, call in [
        ("weight must have 8", lambda: norm.rms_norm(x, torch.ones(9), 1e-5)),
        ("weight must have stride 1", lambda: norm.rms_norm(x, torch.ones(16)[::2], 1e-5)),
        ("must be float32", lambda: norm.layer_norm(x.double(), None, None, 1e-5)),
        ("shape of out", lambda: norm.add_rms_norm(x, x[:, :2], None, 1e-5)),
        ("shape of out", lambda: pointwise.gated_activation(x[..., :7], "silu")),
        ("is not one of", lambda: pointwise.activation(x, "swoosh")),
        ("outside the table", lambda: rotary.rotate_(x, at + 4, table, True)),
        ("outside the table", lambda: rotary.rotate_(x, at - 1, table, True)),
        ("one position", lambda: rotary.rotate_(x, at[:1], table, True)),
        ("at most the head size", lambda: rotary.rotate_(x[..., :6], at, table, True)),
        ("no kernel takes", lambda: norm.rms_norm(x.to(torch.float8_e5m2), None, 1e-5)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
