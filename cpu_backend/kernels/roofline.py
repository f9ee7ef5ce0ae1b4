"""What this machine can reach with the team as it is configured: the yardsticks for benchmarks."""

import statistics
import time

import torch

from cpu_backend.kernels import native, pages, team
from cpu_backend.kernels.native import Op

_ROW_BYTES = 1 << 20
_REPEATS = 5


def read_bytes(threads: int) -> int:
    """What read_bandwidth() reads: several times any last-level cache."""
    return max(1024, 32 * threads) * _ROW_BYTES


def read_bandwidth() -> float:
    """Bytes per second from memory, by the best of several ways to read it."""
    rows = read_bytes(len(team.thread_ids())) // _ROW_BYTES
    data = pages.fresh(rows * _ROW_BYTES).view(torch.float32).view(rows, -1)
    # Random, so that no layer below can merge the pages.
    noise = torch.rand(data.shape[1], generator=torch.Generator().manual_seed(0))
    row_numbers = torch.arange(rows, dtype=torch.float32)[:, None] / rows
    # Filled by the team, so that each row lies on the node that will read it.
    native.launch(Op("add", (data, noise.expand_as(data), row_numbers.expand_as(data))))
    tensors = (torch.empty(rows, dtype=torch.int32), data.view(torch.int32))
    ways = [
        Op(f"read_{streams}", tensors, (ahead,)) for streams in (1, 2, 4, 8) for ahead in (0, 1024)
    ]
    return data.nbytes / min(map(_median_seconds, ways))


def peak_flops(kind: str = "float32") -> float:
    """Operations per second, counting a multiply-add as two. Or of `bfloat16`, or `int8`."""
    counts = torch.empty(
        (256 if kind == "float32" else 32) * len(team.thread_ids()), dtype=torch.float32
    )
    seconds = _median_seconds(Op(f"multiply_{kind}", (counts,), (1 << 16,), (1.0,)))
    return 2 * counts.double().sum().item() / seconds


def _median_seconds(op: Op) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        native.launch(op)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
