"""Describe this machine, what would hold serving back on it, and the cures."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from cpu_backend.cli import report
from cpu_backend.cli.findings import Findings, examine
from cpu_backend.errors import Refusal
from cpu_backend.host import openmp, settings
from cpu_backend.host.detect import read_machine
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Machine
from cpu_backend.host.neighbours import Neighbours
from cpu_backend.host.placement import place


def main(argv: Sequence[str]) -> int:
    parser = report.parser("doctor", __doc__)
    parser.usage = "%(prog)s [--json] [--sysroot DIR] [MODEL [vLLM flags]]"
    parser.epilog = "It exits with 1 if a server would not start."
    options, words = parser.parse_known_args(argv)
    machine = read_machine(options.sysroot)
    found = examine(machine, is_here=options.sysroot is None)
    if words and not found.obstacles:
        found.obstacles.extend(_model_obstacles(words, machine))
    if options.json:
        print(json.dumps(_as_json(machine, found)))
    else:
        print("\n".join(_as_text(machine, found)))
        if options.sysroot is None and (library := openmp.intel_runtime()):
            print(f"\nOpenMP is {openmp.active_runtime()}. For Intel's, set LD_PRELOAD={library}")
    return 1 if found.obstacles else 0


def describe() -> dict[str, Any]:
    machine = read_machine()
    return _as_json(machine, examine(machine, is_here=True))


def _model_obstacles(words: Sequence[str], machine: Machine) -> list[str]:
    from cpu_backend.plugin.command import read_flags
    from cpu_backend.plugin.planning import plan_model

    try:
        obstacle = plan_model(read_flags(words), machine, timed=False).obstacle
    except Refusal as refusal:
        obstacle = str(refusal)
    return [obstacle] if obstacle else []


def _as_json(machine: Machine, found: Findings) -> dict[str, Any]:
    variant, installed = found.variant, found.installed
    nodes = {
        str(node.id): {
            "cpus": node.cpus,
            "memory_bytes": node.memory.total if node.memory else None,
            "available_bytes": node.memory.available if node.memory else None,
            "distances": node.distances,
        }
        for node in machine.nodes
    }
    return {
        "arch": machine.arch,
        "cpu": machine.cpu_name,
        "isa": variant.name,
        "dtypes": variant.dtypes,
        "auto_dtype": variant.auto_dtype,
        "variants": asdict(installed) if installed else None,
        "features": sorted(machine.features),
        "cpus": machine.cpus,
        "allowed_cpus": sorted(machine.allowed_cpus),
        "cores": [core.cpus for core in machine.cores],
        "core_speeds": [round(core.speed, 2) for core in machine.cores],
        "core_caches": [core.last_cache for core in machine.cores],
        "nodes": nodes,
        "allowed_nodes": sorted(machine.allowed_nodes),
        "cpu_quota": machine.cpu_quota,
        "memory_limit_bytes": machine.cgroup_memory.total if machine.cgroup_memory else None,
        "problems": found.problems,
        "starts": not found.obstacles,
    }


def _as_text(machine: Machine, found: Findings) -> Iterator[str]:
    variant, installed = found.variant, found.installed
    quota = "none" if machine.cpu_quota is None else f"{machine.cpu_quota:g}"
    limit = report.describe_memory(machine.cgroup_memory) if machine.cgroup_memory else "none"
    yield f"Machine       {machine.arch}, {len(machine.cores)} cores, {len(machine.cpus)} CPUs"
    yield f"Kernels       {variant.name}, for {', '.join(variant.dtypes)}"
    if installed:
        yield f"  built       {', '.join(installed.built) or 'none'}"
        yield f"  dropped     {', '.join(installed.dropped) or 'none'}"
        yield f"  usable      {', '.join(installed.usable) or 'none'}"
    yield f"Allowed CPUs  {format_ids(machine.allowed_cpus)}"
    yield f"CPU quota     {quota}"
    yield f"Memory limit  {limit}"
    try:
        plan = place(machine, 1, settings.read_settings())
    except Refusal:  # listed among the problems
        plan = None
    if installed and plan:
        with suppress(OSError), closing(Neighbours(plan.ranks[0].cpus[0])) as neighbours:
            if count := neighbours.count():
                yield f"Servers       {count} on these cores, which the busy ones divide among them"
    yield ""
    yield from report.machine_map(machine, plan)
    yield ""
    yield from report.problem_list(found.problems)
    if found.obstacles:
        yield "A server would not start."
