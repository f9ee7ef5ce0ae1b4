"""What would make serving slow on a machine, each with its cure."""

from collections.abc import Iterator, Mapping

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.isa import Variant, select_variant
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.plan import Plan
from cpu_backend.host.units import format_bytes

# vLLM's two processes and a very small model.
_LEAST_MEMORY = 3 * 2**29


def diagnose(
    machine: Machine, variant: Variant, environ: Mapping[str, str], ranks: int = 1
) -> list[str]:
    problems = list(_kernels(machine, variant))
    try:
        settings = names.read_settings(environ)
        plan = place(machine, ranks, settings)
    except Refusal:  # checks.py reports it.
        return problems
    if settings.spins_when_idle:
        problems.append(
            f"{names.OMP_WAIT_POLICY}=active keeps every core busy while the server is idle. "
            "Unset it: by default threads spin briefly, then sleep."
        )
    if settings.threads is not None and settings.cpu_lists is None:
        free = place(machine, ranks, names.read_settings({**environ, names.OMP_THREADS: ""}))
        if settings.threads < (threads := len(free.ranks[0].cpus)):
            problems.append(
                f"{names.OMP_THREADS}={settings.threads} leaves cores idle. "
                f"Unset it to compute on {threads} threads."
            )
    return [*problems, *plan.warnings, *_memory(machine, plan)]


def _kernels(machine: Machine, variant: Variant) -> Iterator[str]:
    best = select_variant(machine, None)
    if variant != best:
        yield f"{names.ISA} selects {variant.name} kernels. Unset it for the faster {best.name}."
    elif variant.arch is None and machine.arch == "x86":
        yield (
            "This CPU shows no AVX2, so the slower generic kernels run. In a virtual machine, "
            "pass the host's CPU model through (-cpu host)."
        )
    elif variant.arch is None:
        yield (
            f"There are no tuned kernels for {machine.arch}, so the slower generic ones run. "
            "Prefer small or quantized models."
        )


def _memory(machine: Machine, plan: Plan) -> Iterator[str]:
    rank = plan.ranks[0]
    homes = {cpu: {node.id for node in machine.nodes_of(cpu)} for cpu in rank.cpus}
    if machine.policy and len(machine.allowed_nodes.union(*homes.values())) > 1:
        yield (
            f"The inherited memory policy ({machine.policy.kind}, node(s) "
            f"{format_ids(machine.policy.nodes)}) is obeyed, so threads do not find their weights "
            "on their own node. For full bandwidth, start without it."
        )
    elif far := [cpu for cpu, nodes in homes.items() if nodes.isdisjoint(rank.memory_nodes)]:
        yield (
            f"CPUs {format_ids(far)} have no memory on their own node that this process may use, "
            "so they read from the nearest one. For full bandwidth, fit or allow memory there."
        )
    if rank.memory is not None and rank.memory.available < _LEAST_MEMORY:
        yield (
            f"Only {format_bytes(rank.memory.available)} of memory is available, and vLLM with the "
            f"smallest model takes about {format_bytes(_LEAST_MEMORY)}. Free some, or raise the "
            "container's limit."
        )
