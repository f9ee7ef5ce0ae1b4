"""What control groups allow this process: cpusets, CPU quota and memory, in v1 and v2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from cpu_backend.host.machine import Memory
from cpu_backend.host.sysroot import Sysroot, number_in

# v1 spells "no limit" as the largest multiple of the page size.
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Limits:
    """An empty set or None means that there is no such limit."""

    cpus: frozenset[int]
    nodes: frozenset[int]
    cpu_quota: float | None
    memory: Memory | None


@dataclass(frozen=True)
class _Mount:
    point: str
    controllers: frozenset[str] | None  # None for v2, which has one tree for all
    subtree: str = "/"


def read_limits(root: Sysroot) -> Limits:
    """The tightest limits on the way from this process's group up to the visible root."""
    mounts = list(_mounts(root)) or _usual_mounts()
    cpusets = _groups(root, mounts, "cpuset")
    quotas = [q for group in _groups(root, mounts, "cpu") if (q := _quota(root, group))]
    pools = [m for group in _groups(root, mounts, "memory") if (m := _memory(root, group))]
    tightest = None
    if pools:
        tightest = Memory(min(m.total for m in pools), min(m.available for m in pools))
    return Limits(
        cpus=_cpuset(root, cpusets, "cpus"),
        nodes=_cpuset(root, cpusets, "mems"),
        cpu_quota=min(quotas, default=None),
        memory=tightest,
    )


def _mounts(root: Sysroot) -> Iterator[_Mount]:
    # Only mountinfo says which subtree is mounted, as it is in a container with no namespace.
    rows = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (\S+) \S+ (\S+)", root.text("proc/self/mountinfo"), re.M
    )
    if not rows:
        table = root.text("proc/mounts") or root.text("proc/self/mounts")
        rows = [("/", *row) for row in re.findall(r"^\S+ (\S+) (\S+) (\S+)", table, re.M)]
    for subtree, point, kind, options in rows:
        if kind in ("cgroup", "cgroup2", "cpuset"):
            controllers = None if kind == "cgroup2" else frozenset([kind, *options.split(",")])
            yield _Mount(_unescape(point), controllers, _unescape(subtree))


def _usual_mounts() -> list[_Mount]:
    names = ("cpuset", "cpu", "cpu,cpuacct", "memory")
    v1 = [_Mount(f"/sys/fs/cgroup/{name}", frozenset(name.split(","))) for name in names]
    return [*v1, _Mount("/sys/fs/cgroup", None)]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _groups(root: Sysroot, mounts: list[_Mount], controller: str) -> list[str]:
    """The directories of this process's group and of its ancestors, innermost first."""
    paths = {
        name: path
        for names, path in re.findall(r"^\d+:([^:]*):(.*)$", root.text("proc/self/cgroup"), re.M)
        for name in names.split(",")
    }
    cpuset_path = root.text("proc/self/cpuset") or "/"
    groups = []
    for mount in mounts:
        if mount.controllers is None or controller in mount.controllers:
            path = paths.get("" if mount.controllers is None else controller, cpuset_path)
            parts = _below(root, mount, PurePosixPath("/", path))
            if parts is not None:
                groups += ["/".join([mount.point, *parts[:n]]) for n in range(len(parts), -1, -1)]
    return groups


def _below(root: Sysroot, mount: _Mount, path: PurePosixPath) -> tuple[str, ...] | None:
    """Where a group lies under a mount point, or None if that shows another part of the tree."""
    subtree = PurePosixPath(mount.subtree)
    if set(subtree.parts) == {"/", ".."}:
        return _search(root, mount.point, len(subtree.parts) - 1, path)
    if mount.subtree != "/":
        return path.relative_to(subtree).parts if path.is_relative_to(subtree) else None
    if ".." in path.parts:  # outside this cgroup namespace
        return ()
    tails = (path.parts[n:] for n in range(1, len(path.parts)))
    return next((t for t in tails if root.is_dir("/".join([mount.point, *t]))), path.parts[1:])


def _search(root: Sysroot, point: str, levels: int, path: PurePosixPath) -> tuple[str, ...] | None:
    """The mount starts `levels` above this cgroup namespace, which hides the names in between."""
    hidden = levels - path.parts.count("..")
    if hidden < 0:
        return None
    known = tuple(part for part in path.parts[1:] if part != "..")
    starts: list[tuple[str, ...]] = [()]
    for _ in range(hidden):
        starts = [(*s, name) for s in starts for name in root.folders("/".join([point, *s]))]
    # The last id is the one in our own namespace, as are those in cgroup.procs.
    own = re.findall(r"^(?:NSp|P)id:.*\b(\d+)\s*$", root.text("proc/self/status"), re.M)[-1:]
    for start in starts:
        listed = root.text("/".join([point, *start, *known, "cgroup.procs"])).split()
        if not hidden or not set(own).isdisjoint(listed):
            return *start, *known
    return ()


def _cpuset(root: Sysroot, groups: list[str], kind: str) -> frozenset[int]:
    """The innermost set: the kernel already keeps it inside those of its ancestors."""
    names = (f"cpuset.{kind}.effective", f"cpuset.effective_{kind}", f"effective_{kind}")
    names_as_set = (f"cpuset.{kind}", kind)
    return root.ids(*(f"{group}/{name}" for group in groups for name in names + names_as_set))


def _quota(root: Sysroot, group: str) -> float | None:
    words = root.text(f"{group}/cpu.max").split() or [
        root.text(f"{group}/cpu.cfs_quota_us"),
        root.text(f"{group}/cpu.cfs_period_us"),
    ]
    quota, period = map(number_in, [*words, ""][:2])
    return quota and quota / (period or 100_000)


def _memory(root: Sysroot, group: str) -> Memory | None:
    stat = root.counters(f"{group}/memory.stat")
    # Above memory.high a process is not killed, but it is throttled to a crawl.
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [root.number(f"{group}/{name}") for name in files]
    limits.append(stat.get("hierarchical_memory_limit"))
    limit = min((n for n in limits if n is not None and 0 <= n < _UNLIMITED), default=None)
    if limit is None:
        return None
    used = root.number(f"{group}/memory.current") or root.number(f"{group}/memory.usage_in_bytes")
    cache = sum(
        stat.get(f"total_{name}", stat.get(name, 0))
        for name in ("active_file", "inactive_file", "slab_reclaimable")
    )
    return Memory(limit, max(limit - max((used or 0) - cache, 0), 0))
