"""Made-up machines, as data and as trees of /proc and /sys files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cpu_backend.host.machine import Core, Machine, Memory, Node
from cpu_backend.host.placement import place
from cpu_backend.host.plan import Plan
from cpu_backend.host.settings import read_settings

GIB = 2**30
CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"


def gib(total: float, available: float | None = None) -> Memory:
    return Memory(int(total * GIB), int((total if available is None else available) * GIB))


def machine(nodes: int = 1, cores: int = 8, smt: int = 1, **changes: Any) -> Machine:
    """`cores` and 64 GiB on each node. As on x86, all first threads are numbered first."""
    count = nodes * cores
    all_cores = tuple(Core(tuple(range(core, count * smt, count))) for core in range(count))
    all_nodes = tuple(
        Node(n, tuple(sorted(c for k in all_cores[n * cores :][:cores] for c in k.cpus)), gib(64))
        for n in range(nodes)
    )
    everything = (frozenset(range(count * smt)), frozenset(range(nodes)))
    return replace(Machine("x86", frozenset(), all_cores, all_nodes, *everything), **changes)


def plan(host: Machine, ranks: int = 1, need: int = 0, **environ: str) -> Plan:
    return place(host, ranks, read_settings(environ), need)


def write(root: Path, *tables: Mapping[str, object]) -> Path:
    for table in tables:
        for name, content in table.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{content}\n")
    return root


def cpu_files(count: int) -> dict[str, object]:
    siblings = {f"{CPU}/cpu{n}/topology/thread_siblings_list": n for n in range(count)}
    return {f"{CPU}/online": f"0-{count - 1}", **siblings}


def node_files(node: int, cpus: str, total: int, distances: Iterable[int] = ()) -> dict[str, str]:
    """A node with `total` GiB, all free."""
    lines = (f"Node {node} {key}: {total * 2**20} kB" for key in ("MemTotal", "MemFree"))
    return {
        f"{NODE}/node{node}/cpulist": cpus,
        f"{NODE}/node{node}/meminfo": "\n".join(lines),
        f"{NODE}/node{node}/distance": " ".join(map(str, distances)),
    }


def meminfo(total: int, available: int) -> dict[str, str]:
    text = f"MemTotal: {total * 2**20} kB\nMemFree: 1024 kB\nMemAvailable: {available * 2**20} kB"
    return {"proc/meminfo": text}


def cgroup2(path: str = "/", **files: object) -> dict[str, object]:
    """A v2 group that holds this process. `cpu_max` stands for the file cpu.max."""
    group = f"sys/fs/cgroup{path}"
    return {
        "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0",
        "proc/self/cgroup": f"0::{path}",
        **{f"{group}/{name.replace('_', '.')}": value for name, value in files.items()},
    }
