"""A graph that leaves its process, and runs on other tensors of the same names."""

import json

import pytest
import torch

from cpu_backend import replay
from cpu_backend.kernels import linear, norm
from cpu_backend.replay import archive


def tensors_and_step(seed):
    """Where each tensor lies in its storage differs with the seed."""
    torch.manual_seed(seed)
    x, scale = torch.randn(16 + seed, 32)[seed:], torch.randn(32 + seed)[seed:]
    weight = linear.pack(torch.randn(24, 32), 8)

    def step(tokens):
        return linear.linear(norm.rms_norm(x[:tokens], scale, 1e-5), weight)[:, 4:]

    return {"x": x, "scale": scale, "weight": weight.data}, step


def exported():
    tensors, step = tensors_and_step(1)
    return json.loads(json.dumps(archive.export(replay.record(step, 16).graph, tensors)))


def test_a_restored_graph_computes_as_a_new_recording_does():
    tensors, step = tensors_and_step(3)
    restored = replay.Program(archive.restore(exported(), tensors), 16)
    recorded = replay.record(step, 16)
    for tokens in (1, 7, 16):
        assert torch.equal(restored(tokens), recorded(tokens))
        torch.testing.assert_close(restored(tokens), step(tokens))


def test_a_tensor_that_is_missing_or_of_another_shape_is_refused():
    tensors, _ = tensors_and_step(3)
    with pytest.raises(archive.Unportable, match="x is not as it was"):
        archive.restore(exported(), tensors | {"x": torch.randn(8, 32)})
    del tensors["scale"]
    with pytest.raises(archive.Unportable, match="scale is not as it was"):
        archive.restore(exported(), tensors)


def test_what_has_no_name_or_no_kernel_is_not_exported():
    tensors, step = tensors_and_step(1)
    with pytest.raises(archive.Unportable, match="no name"):
        archive.export(replay.record(step, 16).graph, {"x": tensors["x"]})
    with pytest.raises(archive.Unportable, match="PyTorch runs aten::cumsum"):
        archive.export(replay.record(lambda n: step(n).cumsum(-1), 16).graph, tensors)
