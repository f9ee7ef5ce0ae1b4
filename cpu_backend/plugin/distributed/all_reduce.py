"""An all-reduce between hosts, in which every rank sends straight to every other.

gloo's own goes round a ring, which takes 2 * (ranks - 1) round trips, and adds in an order that
depends on an element's place. This takes one or two, and gives the bits of kernels/collectives.py.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

# Up to this, a second round trip takes longer than sending the whole to all: 50 µs at 10 Gbit/s.
_MOST_BYTES_IN_ONE_ROUND = 64 * 1024


def in_place(x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Every rank of the group calls this with a contiguous tensor, which becomes the sum."""
    ranks, flat = group.size(), x.view(-1)
    if (ranks - 2) * x.nbytes <= _MOST_BYTES_IN_ONE_ROUND:
        _add_to_own([flat] * ranks, group)
    else:
        parts = flat.tensor_split(ranks)
        _add_to_own(parts, group)
        _swap([parts[group.rank()]] * ranks, parts, group)
    return x


def _add_to_own(parts: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Part r becomes, on rank r, the sum of all ranks' part r."""
    own = parts[group.rank()]
    terms = [own if rank == group.rank() else torch.empty_like(own) for rank in range(len(parts))]
    _swap(parts, terms, group)
    wide = torch.promote_types(own.dtype, torch.float32) if own.is_floating_point() else own.dtype
    total = terms[0]
    for term in terms[1:-1]:
        total = total.to(wide) + term
    torch.add(total, terms[-1], out=own)


def _swap(
    sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor], group: dist.ProcessGroup
) -> None:
    """Both have a tensor for each rank. This rank's own are left alone."""
    peers = [rank for rank in range(group.size()) if rank != group.rank()]
    transfers = [group.recv([received[peer]], peer, 0) for peer in peers]
    transfers += [group.send([sent[peer]], peer, 0) for peer in peers]
    for transfer in transfers:
        transfer.wait()
