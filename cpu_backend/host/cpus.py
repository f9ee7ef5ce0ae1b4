"""Online CPUs, the cores that they form, and how fast each core is."""

import re
from collections.abc import Callable

from cpu_backend.host.machine import Core
from cpu_backend.host.sysroot import Sysroot

_CPUS = "sys/devices/system/cpu"

# An Intel efficiency core has half the vector width of a performance core at the same clock.
_ATOM_SPEED = 0.6
# A low-power one has no L3, and about this share of the others' top frequency.
_LOW_POWER_SPEED = 0.6


def read_online(root: Sysroot, cpuinfo: str) -> frozenset[int]:
    """Online CPUs. Old kernels have no list, and one `online` flag for each CPU instead."""
    listed = root.ids(f"{_CPUS}/online")
    present = frozenset(root.numbered(_CPUS, "cpu"))
    if not present:
        named = re.findall(r"^processor\s*:?\s*([0-9]{1,5})\b", cpuinfo, re.MULTILINE)
        return listed or frozenset(map(int, named))
    candidates = present & listed or present
    # A CPU loses its topology when it goes offline, but a sandbox may show none for any.
    candidates = (
        frozenset(cpu for cpu in candidates if root.is_dir(f"{_CPUS}/cpu{cpu}/topology"))
        or candidates
    )
    return frozenset(cpu for cpu in candidates if root.number(f"{_CPUS}/cpu{cpu}/online") != 0)


def read_cores(root: Sysroot, online: frozenset[int], cpuinfo: str) -> tuple[Core, ...]:
    """Split the online CPUs into cores, ordered by their first CPU."""
    speeds = _speeds(root, online, intel="GenuineIntel" in cpuinfo)
    described = _siblings_in_cpuinfo(cpuinfo)
    cores = []
    left = set(online)
    for cpu in sorted(online):
        if cpu in left:
            siblings = (_siblings(root, cpu) or described.get(cpu, set())) & left | {cpu}
            left -= siblings
            cores.append(Core(tuple(sorted(siblings)), speeds[cpu], _last_cache(root, cpu)))
    return tuple(cores)


def _last_cache(root: Sysroot, cpu: int) -> int:
    cache = f"{_CPUS}/cpu{cpu}/cache/index3"
    sharing = root.ids(f"{cache}/shared_cpu_list") or root.mask(f"{cache}/shared_cpu_map")
    return min(sharing, default=0)


def _siblings(root: Sysroot, cpu: int) -> frozenset[int]:
    # core_id cannot serve: it repeats across the clusters and dies of one package.
    topology = f"{_CPUS}/cpu{cpu}/topology"
    lists = (f"{topology}/thread_siblings_list", f"{topology}/core_cpus_list")
    return root.ids(*lists) or root.mask(f"{topology}/thread_siblings", f"{topology}/core_cpus")


def _siblings_in_cpuinfo(cpuinfo: str) -> dict[int, set[int]]:
    """x86 names each CPU's core in /proc too, which helps in sandboxes that hide /sys."""
    cores: dict[tuple[str, str], set[int]] = {}
    for block in cpuinfo.split("\n\n"):
        fields = dict(
            re.findall(r"^(processor|physical id|core id)\s*: ([0-9]{1,9})\b", block, re.M)
        )
        if len(fields) == 3:
            core = cores.setdefault((fields["physical id"], fields["core id"]), set())
            core.add(int(fields["processor"]))
    return {cpu: core for core in cores.values() for cpu in core}


def _speeds(root: Sysroot, online: frozenset[int], intel: bool) -> dict[int, float]:
    """Relative speeds, from the most direct source that tells the CPUs apart."""

    def file(name: str) -> Callable[[int], float | None]:
        return lambda cpu: root.number(f"{_CPUS}/cpu{cpu}/{name}")

    frequency = file("cpufreq/cpuinfo_max_freq")
    sources = [file("cpu_capacity")]
    sources.append(_intel_kinds(root, online, frequency).get)
    if intel:  # AMD uses this figure to rank identical cores.
        sources.append(file("acpi_cppc/highest_perf"))
    sources.append(frequency)
    for source in sources:
        values = {cpu: source(cpu) or 0 for cpu in online}
        if len(set(values.values())) > 1 and min(values.values()) > 0:
            best = max(values.values())
            return {cpu: value / best for cpu, value in values.items()}
    return dict.fromkeys(online, 1.0)


def _intel_kinds(
    root: Sysroot, online: frozenset[int], frequency: Callable[[int], float | None]
) -> dict[int, float]:
    """Some processors list their low-power cores apart. On others, only the frequency tells."""
    atoms = root.ids("sys/devices/cpu_atom/cpus") & online
    low_power = root.ids("sys/devices/cpu_lowpower/cpus")
    # Those with a list of their own come with efficiency cores as wide as the performance cores.
    peers, speed = (online, 1.0) if low_power else (atoms, _ATOM_SPEED)
    top = max((frequency(cpu) or 0 for cpu in peers), default=0) or 1
    return (
        dict.fromkeys(online, 1.0)
        | {cpu: speed * (frequency(cpu) or top) / top for cpu in atoms}
        | dict.fromkeys(low_power, _ATOM_SPEED * _LOW_POWER_SPEED)
    )
