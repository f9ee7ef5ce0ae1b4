"""NUMA nodes and their memory."""

from cpu_backend.host.machine import Memory, Node
from cpu_backend.host.sysroot import Sysroot, number_in

_NODES = "sys/devices/system/node"


def read_nodes(root: Sysroot, online: frozenset[int]) -> tuple[Node, ...]:
    """Every node, with its online CPUs only. Empty on a kernel built without NUMA."""
    ids = root.numbered(_NODES, "node")
    with_memory = root.ids(f"{_NODES}/has_memory")
    nodes = []
    for node in ids:
        directory = f"{_NODES}/node{node}"
        cpus = root.mask(f"{directory}/cpumap") or root.ids(f"{directory}/cpulist")
        memory = read_memory(root, f"{directory}/meminfo")
        if memory is None and with_memory and node not in with_memory:
            memory = Memory(0, 0)
        # The row has one column for each node in order, whatever gaps their ids have.
        row = [n for word in root.text(f"{directory}/distance").split() if (n := number_in(word))]
        distances = dict(zip(ids, row, strict=True)) if len(row) == len(ids) else {}
        nodes.append(Node(node, tuple(sorted(cpus & online)), memory, distances))
    return tuple(nodes)


def read_memory(root: Sysroot, meminfo: str) -> Memory | None:
    """The machine's or a node's meminfo. Only the machine's has the kernel's own estimate."""
    info = root.counters(meminfo)
    if "MemTotal" not in info:
        return None
    total = info["MemTotal"]
    if "Inactive(file)" in info:
        cache = info["Inactive(file)"] + info.get("Active(file)", 0)
    else:
        cache = max(info.get("FilePages", info.get("Cached", 0)) - info.get("Shmem", 0), 0)
    estimate = info.get("MemFree", total) + cache + info.get("SReclaimable", 0)
    return Memory(total, min(info.get("MemAvailable", estimate), total))
