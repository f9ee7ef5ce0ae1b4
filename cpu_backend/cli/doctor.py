"""Describe this machine, what would hold serving back on it, and the cures."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cpu_backend.cli import report
from cpu_backend.errors import Refusal
from cpu_backend.host import openmp, settings
from cpu_backend.host.detect import read_machine
from cpu_backend.host.diagnosis import diagnose
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.installed import DIRECTORY, Installed, read_installed
from cpu_backend.host.isa import Variant, select_variant
from cpu_backend.host.machine import Machine
from cpu_backend.host.neighbours import Neighbours
from cpu_backend.host.placement import place
from cpu_backend.host.units import format_bytes

# vLLM's message queues between an engine and two workers.
_SHARED_MEMORY = 664 * 2**20


def main(argv: Sequence[str]) -> int:
    options = report.parser("doctor", __doc__).parse_args(argv)
    if options.json:
        print(json.dumps(describe(options.sysroot)))
    else:
        print("\n".join(_as_text(*_examine(options.sysroot))))
        if options.sysroot is None and (library := openmp.intel_runtime()):
            print(f"\nOpenMP is {openmp.active_runtime()}. For Intel's, set LD_PRELOAD={library}")
    return 0


def describe(sysroot: Path | None = None) -> dict[str, Any]:
    return _as_json(*_examine(sysroot))


def _examine(sysroot: Path | None) -> tuple[Machine, Variant, Installed | None, list[str]]:
    machine = read_machine(sysroot)
    variant = select_variant(machine, settings.requested_isa())
    problems = diagnose(machine, variant, os.environ)
    if sysroot is not None:
        return machine, variant, None, problems
    installed = read_installed(DIRECTORY, machine)
    installed.check_requested(settings.requested_isa())
    problems += [*installed.problems(variant), *_installation_problems()]
    return machine, installed.in_use(variant), installed, problems


def _installation_problems() -> Iterator[str]:
    for library in re.split(r"[:\s]+", os.environ.get(settings.PRELOAD, "")):
        if "/" in library and "$" not in library and not Path(library).is_file():
            yield f"{settings.PRELOAD} names {library}, which does not exist. Correct or drop it."
    if Path("/dev/shm").is_dir() and (free := shutil.disk_usage("/dev/shm").free) < _SHARED_MEMORY:
        yield (
            f"/dev/shm has {format_bytes(free)} free: enough for one rank, but two need "
            f"{format_bytes(_SHARED_MEMORY)}. For more, start the container with --shm-size 4g."
        )


def _as_json(
    machine: Machine, variant: Variant, installed: Installed | None, problems: list[str]
) -> dict[str, Any]:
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
        "problems": problems,
    }


def _as_text(
    machine: Machine, variant: Variant, installed: Installed | None, problems: list[str]
) -> Iterator[str]:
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
    yield from report.problem_list(problems)
