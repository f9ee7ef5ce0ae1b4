"""Each of GGUF's types, against the `gguf` package's reading of the same bytes."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, repack
from cpu_backend.plugin.loader.gguf import blocks
from cpu_backend.plugin.loader.gguf.reader import Stored
from cpu_backend.plugin.quantization.tensor import QuantizedTensor
from tests.kernels.support import variant  # noqa: F401

NAMES = (
    """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"""
)
KEPT = [Type[name] for name in NAMES.split()]


def random_tensor(kind, outputs, inputs):
    """Every bit is random, but for blocks whose values would be huge, tiny or no numbers."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // block
    octets = np.random.default_rng(0).integers(256, size=(40 * count, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(octets, kind)).max(1)
    octets = octets[(peaks > 1e-2) & (peaks < 1e4)][:count].reshape(outputs, -1)
    stored = Stored("w", kind, (outputs, inputs), lambda rows: octets[rows])
    weight = QuantizedTensor.of(blocks.source_of(stored), torch.bfloat16)
    return stored, weight, torch.from_numpy(stored.values())


def packed(weight):
    plain = torch.zeros(weight.shape, dtype=weight.dtype)
    result, has_plain_rows = repack.pack(weight.sources, weight.row_index, plain)
    assert not has_plain_rows
    return result


def assert_multiplies(weight, values):
    """No variant rounds these activations. A row's bits do not depend on the other rows."""
    x = torch.randint(
        -1, 2, (39, weight.inputs), generator=torch.Generator().manual_seed(0)
    ).float()
    result, exact = linear.linear(x, weight), x.double() @ values.double().T
    assert ((result - exact).abs() <= 1e-5 * values.norm(dim=1)).all()
    for rows in (1, 2, 3, 5, 7, 16):
        assert torch.equal(linear.linear(x[:rows], weight), result[:rows])


@pytest.mark.parametrize("kind", KEPT, ids=lambda kind: kind.name)
@pytest.mark.usefixtures("variant")
def test_values_are_unchanged_at_about_their_size(kind):
    is_short = gguf.GGML_QUANT_SIZES[kind][0] < 256
    stored, weight, values = random_tensor(kind, 64, 2048 + 64 * is_short)
    held = packed(weight)
    assert torch.equal(linear.unpack(held, torch.float32), values)
    bits = 8 * held.data.nbytes / values.numel()
    assert bits < 1.06 * stored.bits
    assert bits == pytest.approx(blocks.packed_bits(stored), rel=0.03)
    assert_multiplies(held, values)


CUTS = {
    "at a block's edge": slice(256, 768),
    "through blocks": slice(136, 600),
    "in another order": torch.arange(768).view(2, 3, 128).transpose(0, 1).flatten()[:512],
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("kind", KEPT, ids=lambda kind: kind.name)
def test_a_rank_may_take_any_inputs(kind, cut):
    _, weight, values = random_tensor(kind, 37, 768)
    held = packed(weight[3:, CUTS[cut]])
    assert torch.equal(linear.unpack(held, torch.float32), values[3:, CUTS[cut]])
    assert_multiplies(held, values[3:, CUTS[cut]])


def test_types_mix_in_one_matrix():
    kinds = (Type.Q4_K, Type.Q6_K, Type.F16, Type.IQ4_NL, Type.MXFP4)
    _, weights, values = zip(*(random_tensor(kind, 20, 256) for kind in kinds), strict=True)
    held = packed(torch.cat(weights))
    assert held.layout == "q4_k:20+q6_k:20+float16:20+table32:20+mxfp4:20"
    assert_multiplies(held, torch.cat(values))


@pytest.mark.parametrize("kind", blocks.WIDENED, ids=lambda kind: kind.name)
def test_other_types_are_widened_with_only_their_scales_rounded(kind):
    stored, weight, values = random_tensor(kind, 64, 2048)
    held = packed(weight)
    torch.testing.assert_close(linear.unpack(held, torch.float32), values, rtol=2**-11, atol=2e-6)
    assert 8 * held.data.nbytes / values.numel() == pytest.approx(
        blocks.packed_bits(stored), rel=0.03
    )
    assert blocks.packed_bits(stored) <= 5


def test_every_type_that_the_package_decodes_is_read():
    assert {Type.F32, Type.F16, *gguf.quants._type_traits} == {*KEPT, *blocks.WIDENED}
    with pytest.raises(Refusal, match="w has the GGUF type Q8_K"):
        blocks.packed_bits(Stored("w", Type.Q8_K, (1, 256), None))


@pytest.mark.parametrize(
    "kind", [Type.F16, Type.Q4_0, Type.Q6_K, Type.MXFP4], ids=lambda kind: kind.name
)
def test_a_scale_that_is_no_number_is_noticed(kind):
    stored, _, _ = random_tensor(kind, 2, 256)
    ones = Stored("w", kind, stored.shape, lambda rows: stored.read(rows) | 255)
    with pytest.raises(ValueError, match=r"finite|NaN"):
        packed(QuantizedTensor.of(blocks.source_of(ones), torch.bfloat16))
