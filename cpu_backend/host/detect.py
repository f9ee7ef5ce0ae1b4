"""Read a Machine from /proc and /sys. Decides nothing."""

import os
import platform
import re
from pathlib import Path

from cpu_backend.errors import Refusal
from cpu_backend.host import isa
from cpu_backend.host.cgroups import read_limits
from cpu_backend.host.cpus import read_cores, read_online
from cpu_backend.host.machine import Machine, Memory, Node, Policy
from cpu_backend.host.nodes import read_memory, read_nodes
from cpu_backend.host.sysroot import Sysroot, ids_in

THIS_HOST = Sysroot(Path("/"))


def read_machine(sysroot: Path | None = None) -> Machine:
    """This host, or the one whose `proc/` and `sys/` are under `sysroot`."""
    live = sysroot is None
    root = THIS_HOST if sysroot is None else Sysroot(sysroot)
    cpuinfo = root.text("proc/cpuinfo")
    online = read_online(root, cpuinfo)
    limits = read_limits(root)
    memory = read_memory(root, "proc/meminfo")
    if live:
        # The kernel's answer covers cpusets, and holds where a container fakes or hides /sys.
        allowed = frozenset(os.sched_getaffinity(0))
        online |= allowed
        memory = memory or _system_memory()
    else:
        allowed = _narrow(online, limits.cpus, _status(root, "Cpus_allowed_list"))
    if not online:
        raise Refusal(
            f"{sysroot} describes no CPU: it has neither sys/devices/system/cpu nor proc/cpuinfo. "
            "Give the directory that holds a machine's proc/ and sys/."
        )
    arch = isa.architecture(platform.machine() if live else _uname(root), cpuinfo)
    nodes = read_nodes(root, online) or (Node(0, tuple(sorted(online)), memory),)
    with_memory = frozenset(node.id for node in nodes if node.has_memory)
    mode, named = _inherited_policy(root)
    allowed_nodes = _narrow(
        with_memory or frozenset(node.id for node in nodes),
        limits.nodes,
        _status(root, "Mems_allowed_list"),
        frozenset() if mode == "prefer" else named,
    )
    policy = None
    if mode != "bind" and named & allowed_nodes:
        policy = Policy("preferred" if mode == "prefer" else "interleave", named & allowed_nodes)
    return Machine(
        arch=arch,
        features=isa.features(arch, cpuinfo),
        cores=read_cores(root, online, cpuinfo),
        nodes=nodes,
        allowed_cpus=allowed,
        allowed_nodes=allowed_nodes,
        memory=memory,
        cgroup_memory=limits.memory,
        cpu_quota=limits.cpu_quota,
        policy=policy,
        cpu_name=next(
            iter(re.findall(r"^(?:model name|cpu|CPU part)\s*: (.+)", cpuinfo, re.M)), ""
        ),
    )


def _narrow(ids: frozenset[int], *limits: frozenset[int]) -> frozenset[int]:
    """Apply each limit, except one that would leave nothing: the kernel ignores those too."""
    for limit in limits:
        ids = ids & limit or ids
    return ids


def _uname(root: Sysroot) -> str:
    return root.text("proc/sys/kernel/arch")


def _status(root: Sysroot, key: str) -> frozenset[int]:
    match = re.search(rf"^{key}:(.*)$", root.text("proc/self/status"), re.MULTILINE)
    return ids_in(match[1] if match else "")


def _inherited_policy(root: Sysroot) -> tuple[str, frozenset[int]]:
    """The kernel's word for what `numactl` has set, and its nodes."""
    first_mapping = root.text("proc/self/numa_maps", limit=512)
    pattern = r"\w+ (?:weighted )?(bind|interleave|prefer)(?: \(many\))?[^:\s]*:(\S+)"
    match = re.match(pattern, first_mapping)
    return (match[1], ids_in(match[2])) if match else ("default", frozenset())


def _system_memory() -> Memory:
    """For a sandbox that hides /proc/meminfo."""
    page = os.sysconf("SC_PAGE_SIZE")
    return Memory(page * os.sysconf("SC_PHYS_PAGES"), page * os.sysconf("SC_AVPHYS_PAGES"))
