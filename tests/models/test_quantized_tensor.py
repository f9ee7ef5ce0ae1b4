"""Blocks of codes on their way through a loader, against the same ops on their values."""

import pytest
import torch

from cpu_backend.kernels import formats, linear, repack
from cpu_backend.kernels.grid_blocks import GridBlocks
from cpu_backend.plugin.loader.file_pages import FilePages
from cpu_backend.plugin.quantization.tensor import QuantizedTensor


def random_weight(name, outputs, inputs, kind=formats.GRID4, group=32, shuffled=False):
    """A quantized tensor, and its values. The scales are short, so packing rounds none."""
    codes = torch.randint(2**kind.bits, (outputs, inputs), dtype=torch.uint8)
    scales = torch.randint(1, 256, (outputs, inputs // group)) / 4096
    zeros = torch.randint(2**kind.bits, scales.shape, dtype=torch.uint8)
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // group
    grids = (codes.__getitem__, scales, zeros, torch.arange(outputs), groups)
    blocks = GridBlocks(name, kind, outputs, torch.arange(inputs), *grids)
    return QuantizedTensor.of(blocks, torch.float32), scales[:, groups] * (
        codes - zeros[:, groups].float()
    )


MOVES = {
    "shard the outputs": lambda a, b: a.narrow(0, 3, 6),
    "shard the inputs through a block": lambda a, b: a[:, 16:80],
    "every other input": lambda a, b: a[:, 1::2],
    "split the inputs": lambda a, b: a.chunk(2, 1)[1],
    "transpose and shard": lambda a, b: a.T.contiguous()[32:].T,
    "interleave heads": lambda a, b: a.view(2, 2, 3, 96).transpose(1, 2).reshape(12, -1),
    "fuse": lambda a, b: torch.cat([b[1:], a]),
    "stack experts": lambda a, b: torch.stack([a, b]).mT[1],
    "stack pairs": lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    "choose inputs": lambda a, b: a[:, torch.tensor([40, 0, 1])],
    "choose rows": lambda a, b: a[torch.tensor([5, -1, 5])].index_select(0, torch.tensor([1, 0])),
}
OTHERS = {
    "scale": lambda a, b: a * 2,
    "one input": lambda a, b: a[:, 5],
    "mix inputs with rows": lambda a, b: a.reshape(24, 48),
    "join inputs": lambda a, b: torch.cat([a, b], 1),
    "repeat an input": lambda a, b: a[:, torch.tensor([1, 1])],
    "join with floats": lambda a, b: torch.cat([a, torch.ones(1, 96)]),
    "copy": lambda a, b: torch.empty(12, 96).copy_(a),
}


@pytest.mark.parametrize("name", [*MOVES, *OTHERS])
def test_moves_keep_the_codes_and_other_ops_see_the_values(name):
    (a, a_values), (b, b_values) = random_weight("a", 12, 96), random_weight("b", 12, 96)
    op = (MOVES | OTHERS)[name]
    result, expected = op(a, b), op(a_values, b_values)
    assert isinstance(result, QuantizedTensor) == (name in MOVES)
    if name in MOVES:
        assert result.weights_by_name().total() == expected.numel()
        result = result.dequantized()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("stacked", [False, True], ids=["a matrix", "a stack"])
def test_parts_that_differ_become_segments(stacked, monkeypatch):
    monkeypatch.setattr(repack, "_WEIGHTS_IN_A_BAND", 7 * 128)
    kinds = [{}, {}, {"shuffled": True}, {"kind": formats.GRID8, "group": 64}]
    parts, values = zip(*(random_weight("w", 20, 128, **each) for each in kinds), strict=True)
    fused, floats = torch.cat(parts), torch.randn(5, 128)
    expected = torch.cat([*values, floats])
    index = torch.cat([fused.row_index.flatten(), torch.full((5,), repack.NO_SOURCE)])
    plain = torch.cat([torch.zeros(80, 128), floats])
    if stacked:
        index, plain, expected = (torch.stack([each] * 2) for each in (index, plain, expected))
    packed, _ = repack.pack(fused.sources, index, plain)
    assert packed.layout == "grid4/32/0:40+grid4/32/128:20+grid8/64/0:20+float32:5"
    assert formats.parse_layout(packed.layout, 85) == packed.segments
    assert torch.equal(linear.unpack(packed, torch.float32), expected)

    x, bias = torch.randint(-1, 2, (3, 128)).float(), torch.randn(85)
    if stacked:
        ids = torch.tensor([[1], [0], [1]])
        result = linear.grouped_linear(x[:, None], ids, packed, bias.expand(2, -1))[:, 0]
    else:
        result = linear.linear(x, packed, bias)
    torch.testing.assert_close(
        result, x @ expected.view(-1, 128)[:85].T + bias, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("kind", [formats.GRID4, formats.GRID8], ids=["4 bits", "8 bits"])
@pytest.mark.parametrize("rows", [1, 40])
def test_an_outlier_costs_only_32_inputs_their_precision_in_a_large_group(kind, rows):
    weight, values = random_weight("w", 64, 256, kind, group=128)
    packed, _ = repack.pack(weight.sources, weight.row_index.flatten(), torch.zeros(64, 256))
    x = torch.randn(rows, 256)
    x[:, :32] = 0
    outlier = 1000 * torch.eye(1, 256)
    rest = linear.linear(x + outlier, packed) - outlier @ values.T
    assert (rest - x @ values.T).norm() < 0.02 * (x @ values.T).norm()


def test_releasing_pages_loses_no_value(tmp_path):
    (file := tmp_path / "data").write_bytes(bytes([7]) * (16 << 20))
    mapped = torch.from_file(str(file), shared=False, size=16 << 20, dtype=torch.uint8)
    pages, private = FilePages(), torch.ones(16 << 20, dtype=torch.uint8)
    for tensor in (mapped, private, mapped):
        pages.before_read(tensor)
    pages.stop()
    mapped[0] = 8
    pages.release()
    assert (private.min(), mapped[0], mapped[1:].min()) == (1, 8, 7)
