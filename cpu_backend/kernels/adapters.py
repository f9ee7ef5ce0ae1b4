"""Products with the small matrices of LoRA adapters, where each row has an adapter of its own."""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride


@torch_op("adapt", mutates=("out",))
def adapt(
    out: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    add: bool,
    scale: float = 1.0,
) -> None:
    """Sets, or adds to, out[t] the product scale * weights[ids[t]] @ x[t]. An id of -1 gives 0."""
    native.launch(Op("adapter", (out, with_unit_stride(x), ids, weights), (add,), (scale,)))
