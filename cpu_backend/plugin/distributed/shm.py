"""Gives the ranks of a group one segment of memory, if they are on one host.

The segment has no name, so it takes nothing from /dev/shm and cannot outlive its processes.
"""

import mmap
import os
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from vllm.logger import init_logger

from cpu_backend.kernels import collectives

logger = init_logger(f"vllm.{__name__}")

T = TypeVar("T")


def from_everyone(value: T, group: dist.ProcessGroup) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def on_one_host(group: dist.ProcessGroup) -> bool:
    """Containers count as hosts of their own."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    spaces = tuple(os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))
    return len(set(from_everyone((boot, spaces), group))) == 1


def open_segment(group: dist.ProcessGroup) -> collectives.Segment | None:
    """Every rank of the gloo group calls this, and either all get the segment or none does."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    size = collectives.segment_bytes(ranks)
    if size is None or not on_one_host(group):
        return None
    with open(os.memfd_create("cpu-backend-collectives"), "r+b") as own:
        own.truncate(size)
        path = from_everyone(f"/proc/{os.getpid()}/fd/{own.fileno()}", group)[0]
        fault = None
        try:
            with open(path, "r+b") as first:
                memory = torch.frombuffer(mmap.mmap(first.fileno(), size), dtype=torch.uint8)
        except OSError as error:
            fault = str(error)
        faults = list(filter(None, from_everyone(fault, group)))
    if faults:
        logger.warning_once("The ranks cannot share memory, and use the slower gloo: %s", faults[0])
        return None
    return collectives.Segment(memory, rank, ranks)
