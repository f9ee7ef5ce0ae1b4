"""Divide physical cores among ranks, and choose the hardware threads that each computes on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Core, Machine
from cpu_backend.host.settings import Settings

# Every op ends in a barrier, so a team moves at the pace of its slowest core. Cores below
# SLOW are left out, unless the whole team at their pace is SLOW_GAIN times the rest alone.
SLOW = 0.7
SLOW_GAIN = 1.5
# A rank gives the scheduler and the API server a core only if that costs it 1/16 or less.
RESERVE_FROM = 16
# A POWER core needs several threads to fill its vector units; elsewhere siblings only compete.
POWER_THREADS = 4


@dataclass(frozen=True)
class Share:
    """The cores of one rank."""

    cpus: tuple[int, ...]  # one for each compute thread
    cores: tuple[Core, ...]  # in use or not
    reserved: tuple[int, ...] = ()  # one CPU of each core that is kept for the scheduler


def divide(
    machine: Machine, cpus: frozenset[int], ranks: int, settings: Settings, order: Sequence[int]
) -> list[Share]:
    """Share out `cpus`. Ranks take the nodes of `order` first."""
    cores = _cores(machine, cpus, ranks)
    fast = _fast(cores)
    if len(fast) < ranks:
        fast = cores
    groups = [cores] if ranks == 1 else _by_rank(machine, cores, fast, ranks, order)
    groups = [_best_first(machine, group) for group in groups]
    teams = [[core for core in group if core in fast] for group in groups]
    width = POWER_THREADS if machine.arch == "power" else 1

    if settings.reserved_cpus is not None:
        reserved = _reserve_exactly(cores, teams, settings.reserved_cpus)
    else:
        reserved = _reserve_where_it_pays(machine, cores, teams, width, settings.threads or 0)
    teams = [[core for core in team if core not in reserved] for team in teams]

    counts = [len(_threads(team, width)) for team in teams]
    if settings.threads is not None:
        counts = [settings.threads] * ranks
    elif machine.cpu_quota is not None:
        quota = int(machine.cpu_quota)
        if (
            quota <= sum(counts)
            and quota >= RESERVE_FROM * ranks
            and settings.reserved_cpus is None
        ):
            quota -= ranks
        counts = fill(max(quota, ranks), counts)

    shares = []
    for group, team, count in zip(groups, teams, counts, strict=True):
        free = [core for core in group if core not in reserved]
        wanted = [*_threads(team, width), *_threads(free, max(len(c.cpus) for c in free))]
        chosen = tuple(dict.fromkeys(wanted))[: min(count, settings.thread_limit or count)]
        shares.append(Share(chosen, tuple(group), _first_cpus(reserved, within=group)))
    elsewhere = [core for core in reserved if not any(core in group for group in groups)]
    shares[0] = replace(shares[0], reserved=shares[0].reserved + _first_cpus(elsewhere, cores))
    return shares


def fill(total: int, caps: Sequence[int]) -> list[int]:
    """Split `total` as evenly as the caps allow."""
    parts = [0] * len(caps)
    for done, index in enumerate(sorted(range(len(caps)), key=lambda i: (caps[i], -i))):
        parts[index] = min(caps[index], total // (len(caps) - done))
        total -= parts[index]
    return parts


def _cores(machine: Machine, cpus: frozenset[int], ranks: int) -> list[Core]:
    """The usable part of each core. Siblings stand alone only if ranks outnumber cores."""
    if ranks > len(cpus):
        raise Refusal(
            f"{ranks} ranks need a CPU each, but this process may use only {len(cpus)} "
            f"({format_ids(cpus)}). Lower the tensor, pipeline or data-parallel size."
        )
    parts = [replace(c, cpus=tuple(cpu for cpu in c.cpus if cpu in cpus)) for c in machine.cores]
    cores = [core for core in parts if core.cpus]
    while len(cores) < ranks:
        widest = max(cores, key=lambda core: len(core.cpus))
        half = len(widest.cpus) // 2
        cores.remove(widest)
        cores += [replace(widest, cpus=part) for part in (widest.cpus[:half], widest.cpus[half:])]
    return sorted(cores, key=lambda core: core.cpus)


def _fast(cores: list[Core]) -> list[Core]:
    def pace(team: list[Core]) -> float:
        return len(team) * min(core.speed for core in team)

    speeds = sorted({core.speed for core in cores}, reverse=True)
    team = [core for core in cores if core.speed >= SLOW * speeds[0]]
    for speed in speeds:
        wider = [core for core in cores if core.speed >= speed]
        if len(wider) > len(team) and pace(wider) >= SLOW_GAIN * pace(team):
            team = wider
    return team


def _by_node(machine: Machine, cores: list[Core]) -> dict[int, list[Core]]:
    nodes: dict[int, list[Core]] = {}
    for core in cores:
        nodes.setdefault(machine.nodes_of(core.cpus[0])[0].id, []).append(core)
    return dict(sorted(nodes.items()))


def _by_rank(
    machine: Machine, cores: list[Core], fast: list[Core], ranks: int, order: Sequence[int]
) -> list[list[Core]]:
    """A node for each rank while there are nodes, then more ranks where they get most cores."""
    nodes = _by_node(machine, fast)
    slow = _by_node(machine, [core for core in cores if core not in fast])
    position = {node: order.index(node) if node in order else len(order) for node in nodes}
    best = sorted(
        nodes, key=lambda n: (position[n], -len(nodes[n]), n not in machine.allowed_nodes)
    )
    req_indices = dict.fromkeys(sorted(best[:ranks], key=lambda n: (position[n], n)), 1)
    for _ in range(ranks - len(req_indices)):
        req_indices[max(req_indices, key=lambda n: len(nodes[n]) / (req_indices[n] + 1))] += 1
    return [
        _part(nodes[node], req_index, count) + _part(slow.get(node, []), req_index, count)
        for node, count in req_indices.items()
        for req_index in range(count)
    ]


def _part(cores: list[Core], index: int, count: int) -> list[Core]:
    """Neighbours stay together, as they tend to share a cache."""
    return cores[len(cores) * index // count : len(cores) * (index + 1) // count]


def _best_first(machine: Machine, cores: list[Core]) -> list[Core]:
    """Fast cores first, taking the nodes in turn, so that any prefix is a balanced team."""
    turn = {
        core: index
        for node in _by_node(machine, cores).values()
        for index, core in enumerate(sorted(node, key=lambda core: -core.speed))
    }
    top = max(core.speed for core in cores)
    return sorted(turn, key=lambda core: (core.speed < SLOW * top, turn[core]))


def _threads(cores: list[Core], width: int) -> list[int]:
    """Up to `width` CPUs of each core: every first thread comes before any second one."""
    return [core.cpus[n] for n in range(width) for core in cores if n < len(core.cpus)]


def _reserve_where_it_pays(
    machine: Machine, cores: list[Core], teams: list[list[Core]], width: int, wanted: int
) -> list[Core]:
    busy = [core for team in teams for core in team]
    quota_binds = machine.cpu_quota is not None and machine.cpu_quota < len(_threads(busy, width))
    if len(busy) < len(cores) or quota_binds:  # some core is idle anyway
        return []
    large = [team for team in teams if len(team) >= RESERVE_FROM]
    return [team[-1] for team in large if len(_threads(team[:-1], width)) >= wanted]


def _reserve_exactly(cores: list[Core], teams: list[list[Core]], count: int) -> list[Core]:
    if count > len(cores) - len(teams):
        raise Refusal(
            f"{names.RESERVED_CPUS}={count} leaves no core to compute on: this process may use "
            f"{len(cores)} for {len(teams)} rank(s). "
            f"Reserve at most {len(cores) - len(teams)}, or unset it."
        )
    reserved = [core for core in cores if not any(core in team for team in teams)][::-1][:count]
    left = [list(team) for team in reversed(teams)]
    return reserved + [max(left, key=len).pop() for _ in range(count - len(reserved))]


def _first_cpus(cores: list[Core], within: list[Core]) -> tuple[int, ...]:
    return tuple(core.cpus[0] for core in cores if core in within)
