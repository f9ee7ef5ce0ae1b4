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
    experts: torch.Tensor | None = None,
) -> None:
    """Sets, or adds to, out[t] the product scale * weights[ids[t], experts[t]] @ x[t].

    An id of -1 gives 0. Without `experts`, every row takes the first.
    """
    tensors = (out, with_unit_stride(x), ids, experts, weights)
    native.launch(Op("adapter", tensors, (add,), (scale,)))


@torch_op("adapter_embedding")
def adapter_embedding(
    tokens: torch.Tensor, ids: torch.Tensor, tables: torch.Tensor
) -> torch.Tensor:
    """tables[ids[t], tokens[t]] for each t. An id of -1 gives zeros."""
    out = tables.new_empty((tokens.shape[0], tables.shape[-1]))
    native.launch(Op("adapter_embedding", (out, tokens, ids, tables)))
    return out
