import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.host.isa import variant_named
from cpu_backend.kernels import linear
from tests.kernels.support import assert_rounded, dtypes, examples, padded, seeds, threads

pytestmark = pytest.mark.usefixtures("variant")

rows = st.integers(0, 14) | st.sampled_from([127, 128, 129, 260])
outputs = st.integers(1, 70) | st.sampled_from([257, 1100])
inputs = st.integers(1, 70) | st.sampled_from([255, 256, 257, 777])


def unpacked(packed):
    return linear.embedding(torch.arange(packed.outputs), packed, torch.float32).double()


@examples(80)
@given(rows, outputs, inputs, dtypes, dtypes, st.booleans(), seeds)
def test_float_product(variant, m, n, k, weight_dtype, dtype, biased, seed):
    torch.manual_seed(seed)
    x, weight = padded((m, k), dtype), padded((n, k), weight_dtype)
    bias = torch.randn(n).to(dtype) if biased else None
    packed = linear.pack(weight)
    rounds = weight_dtype == torch.bfloat16 and variant_named(variant).multiplies_bfloat16
    exact = (x.bfloat16() if rounds else x).double() @ weight.double().T + (
        bias.double() if biased else 0
    )
    assert_rounded(linear.linear(x, packed, bias), exact, slack=4e-7 * k)
    assert torch.equal(unpacked(packed), weight.double())
    assert packed.data.nbytes == linear.packed_bytes(n, k, weight_dtype)


@examples(80)
@given(rows, outputs, inputs, dtypes, st.sampled_from([8, 4]), seeds)
def test_integer_product(m, n, k, dtype, bits, seed):
    torch.manual_seed(seed)
    x, weight, bias = padded((m, k), dtype), padded((n, k), dtype), torch.randn(n)
    packed = linear.pack(weight, bits)
    held = unpacked(packed)
    # Rotating spreads the errors evenly over a row. Scaling the inputs back can only shrink them.
    size = weight.double().abs().amax(1, keepdim=True)
    assert ((held - weight.double()).abs() <= size * (0.6 if bits == 4 else 0.06)).all()
    noise = x.double().abs().amax(1, keepdim=True) / 126 * size.T * k**0.5
    error = linear.linear(x, packed, bias, torch.float32) - (x.double() @ held.T + bias)
    assert (error.abs() <= 3 * noise + 1e-5).all()


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.0095), (4, 0.0750)])
@pytest.mark.parametrize("outliers", [False, True])
def test_quantization_error_as_a_share_of_the_weights(bits, limit, outliers):
    # A symmetric grid for each 32 normal weights gives 0.0054 and 0.086, and more with outliers.
    # In 8 bits, one scale serves 256 weights, and must fit the sum of each pair too.
    weight = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    if outliers:
        weight.view(-1)[::97] *= 8
    assert (unpacked(linear.pack(weight, bits)) - weight).std() < limit * weight.std()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("kind", ["outlier", "positive", "constant"])
def test_rotating_serves_any_activations(bits, kind):
    torch.manual_seed(0)
    packed, x = linear.pack(torch.randn(64, 576), bits), torch.randn(9, 576)
    x = {"outlier": x.index_fill(1, torch.tensor([5, 520]), 1e4), "positive": x.abs()}.get(
        kind, x * 0 + 1
    )
    exact = x.double() @ unpacked(packed).T
    assert (linear.linear(x, packed) - exact).std() < 0.012 * exact.std()


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.015), (4, 0.1)])
def test_inputs_with_large_activations_and_small_weights_stay_accurate(bits, limit):
    # Trained models have such inputs. On one grid with the others, the 4-bit error is over 0.4.
    torch.manual_seed(0)
    weight, x = torch.randn(256, 512), torch.randn(20, 512)
    weight[:, ::37] /= 30
    x[:, ::37] *= 30
    exact = x @ weight.T
    assert (linear.linear(x, linear.pack(weight, bits)) - exact).std() < limit * exact.std()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.parametrize(("w", "a"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("every", [1, 256])
def test_the_largest_integer_sums_do_not_overflow(bits, m, w, a, every):
    # Lone values rotate to codes that are all as large as they can be, with the same signs.
    line = (torch.arange(1 << 15) % every == 0).float()
    packed = linear.pack(w * line.expand(256, -1), bits)
    out = linear.linear(a * line.expand(m, -1), packed)
    torch.testing.assert_close(out, torch.full_like(out, w * a * line.sum()), rtol=0.03, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_zero_groups_and_rows_stay_zero(bits):
    weight = torch.randn(20, 256)
    weight[3], weight[:, 64:128] = 0, 0
    packed = linear.pack(weight, bits)
    assert not unpacked(packed)[weight == 0].any()
    x = torch.zeros(2, 256)
    x[1, 64:128] = 5
    assert not linear.linear(x, packed).any()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("w", "a"), [(100, -83), (-100, 83), (0, 100), (-40, -40)])
def test_extreme_magnitudes_keep_their_precision(bits, w, a):
    torch.manual_seed(0)
    weight, x = torch.randn(16, 128), torch.randn(5, 128)
    w, a = 2.0**w, 2.0**a  # Which round the scales alike.
    usual = linear.linear(x, linear.pack(weight, bits))
    extreme = linear.linear(x * a, linear.pack(weight * w, bits)).double() / (w * a)
    torch.testing.assert_close(extreme.float(), usual, rtol=0, atol=0.02)


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_row(bits, bad):
    x, packed = torch.randn(7, 100), linear.pack(torch.randn(20, 100), bits)
    clean = linear.linear(x, packed)
    x[2, 40] = bad
    out = linear.linear(x, packed)
    assert not out[2].isfinite().any()
    assert torch.equal(out[3:], clean[3:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused(bits, bad):
    weight = torch.randn(40, 70)
    weight[39, 69] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        linear.pack(weight, bits)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_results_depend_on_neither_threads_nor_batch(bits):
    weight, x = torch.randn(1500, 300).bfloat16(), torch.randn(401, 300)
    expected = linear.linear(x, linear.pack(weight, bits))
    for nodes in ([0], [0] * 3, [0] * 16, [0] * 20 + [1] * 13):
        with threads(nodes):
            packed = linear.pack(weight, bits)
            for m in (1, 2, 5, 401):
                assert torch.equal(linear.linear(x[:m], packed), expected[:m])


def test_leading_dimensions_and_transposed_input():
    weight, x = torch.randn(9, 12), torch.randn(12, 5, 2).permute(2, 1, 0)
    torch.testing.assert_close(linear.linear(x, linear.pack(weight)), x @ weight.T)
    torch.testing.assert_close(linear.linear(x[0, 0], linear.pack(weight)), x[0, 0] @ weight.T)


def test_bad_arguments_raise():
    packed = linear.pack(torch.randn(8, 16))
    short = linear.PackedWeight(packed.data[:-64], packed.segments, 16)
    for message, call in [
        ("as wide as", lambda: linear.linear(torch.randn(2, 17), packed)),
        ("x must be float32", lambda: linear.linear(torch.ones(2, 16).long(), packed)),
        ("bias must have 8", lambda: linear.linear(torch.randn(2, 16), packed, torch.ones(7))),
        ("another shape", lambda: linear.linear(torch.randn(2, 16), short)),
        ("outside the table", lambda: linear.embedding(torch.tensor([8]), packed, torch.float32)),
        ("outside the table", lambda: linear.embedding(torch.tensor([-1]), packed, torch.float32)),
        ("not torch.float64", lambda: linear.pack(torch.randn(8, 16).double())),
        ("8 or 4 bits", lambda: linear.pack(torch.randn(8, 16), 3)),
        ("at least one input", lambda: linear.pack(torch.randn(8, 0))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
