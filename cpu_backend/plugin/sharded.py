"""vLLM's sharded checkpoints, from weights that exist only in packed form."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear


@contextmanager
def unpacked(model: torch.nn.Module) -> Iterator[None]:
    """Inside, the model's state is as the loader left it, at the price of a second copy."""
    weights = [(p, p.data, p.packed) for p in model.parameters() if hasattr(p, "packed")]
    if any(packed.format.is_quantized for _, _, packed in weights):
        raise Refusal(
            "Quantized weights have no checkpoint form. Save the shards without --quantization; a "
            "quantized model starts fast from the store anyway."
        )
    try:
        for weight, _, packed in weights:
            weight.data = linear.unpack(packed, weight.dtype)
        yield
    finally:
        for weight, data, _ in weights:
            weight.data = data
