"""The CPU and node lists that a user gave, checked against the machine."""

from collections import Counter

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host.idlist import format_ids, parse_ids
from cpu_backend.host.machine import Machine
from cpu_backend.host.settings import Settings


def chosen_cpus(machine: Machine, ranks: int, settings: Settings) -> list[tuple[int, ...]]:
    """One list for each rank from VLLM_CPU_OMP_THREADS_BIND, or none if we are to choose."""
    if settings.cpu_lists is None:
        return []
    try:
        lists = [parse_ids(text) for text in settings.cpu_lists.removesuffix("|").split("|")]
        _check_cpus(machine, ranks, lists)
    except ValueError as cause:
        raise Refusal(
            f"{names.THREADS_BIND}={settings.environ[names.THREADS_BIND]!r} cannot work: {cause}. "
            f"This process may use CPUs {format_ids(machine.allowed_cpus)}. Choose among those, "
            "one list for each rank with | between them, or use auto or nobind."
        ) from None
    return lists[:ranks]


def chosen_nodes(machine: Machine, settings: Settings) -> tuple[int, ...]:
    """The nodes of CPU_VISIBLE_MEMORY_NODES in the user's order, or none if we are to choose."""
    if settings.memory_nodes is None:
        return ()
    with_cpus = {node.id for node in machine.nodes if machine.allowed_cpus & set(node.cpus)}
    usable = machine.allowed_nodes | with_cpus
    try:
        nodes = parse_ids(settings.memory_nodes)
        if not nodes:
            raise ValueError("it names no node")
        if unusable := set(nodes) - usable:
            raise ValueError(f"it names node(s) {format_ids(unusable)}")
    except ValueError as cause:
        raise Refusal(
            f"{names.MEMORY_NODES}={settings.environ[names.MEMORY_NODES]!r} cannot work: {cause}. "
            f"This process may use nodes {format_ids(usable)}. Choose among those, or unset it."
        ) from None
    return nodes


def _check_cpus(machine: Machine, ranks: int, lists: list[tuple[int, ...]]) -> None:
    uses = Counter(cpu for cpus in lists for cpu in cpus)
    if not all(lists):
        raise ValueError("one of its lists is empty")
    if shared := [cpu for cpu, count in uses.items() if count > 1]:
        raise ValueError(f"two ranks would share CPU(s) {format_ids(shared)}")
    if forbidden := uses.keys() - machine.allowed_cpus:
        raise ValueError(f"it names CPU(s) {format_ids(forbidden)}, which are not allowed")
    if len(lists) < ranks:
        raise ValueError(f"it has {len(lists)} list(s) for {ranks} ranks")
