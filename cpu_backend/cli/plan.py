"""Show where each rank's threads and memory would go."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from cpu_backend.cli import report
from cpu_backend.host.detect import read_machine
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.plan import Plan
from cpu_backend.host.settings import read_settings


def main(argv: Sequence[str]) -> int:
    parser = report.parser("plan", __doc__)
    parser.add_argument(
        "--ranks",
        type=int,
        default=1,
        metavar="N",
        help="tensor x pipeline x data-parallel ranks on this machine (default: 1)",
    )
    options = parser.parse_args(argv)
    machine = read_machine(options.sysroot)
    plan = place(machine, options.ranks, read_settings())
    print(json.dumps(_as_json(plan)) if options.json else "\n".join(_as_text(machine, plan)))
    return 0


def _as_json(plan: Plan) -> dict[str, Any]:
    ranks = [
        {
            "cpus": rank.cpus,
            "memory_nodes": rank.memory_nodes,
            "memory_bytes": rank.memory.available if rank.memory else None,
            "env": rank.env,
            "helper_cpus": rank.helper_cpus,
        }
        for rank in plan.ranks
    ]
    return {
        "ranks": ranks,
        "reserved_cpus": plan.reserved_cpus,
        "pinned": plan.pin,
        "problems": plan.warnings,
    }


def _as_text(machine: Machine, plan: Plan) -> Iterator[str]:
    yield from report.machine_map(machine, plan)
    yield ""
    for index, rank in enumerate(plan.ranks):
        where = f"on CPUs {format_ids(rank.cpus)}" if plan.pin else "that we do not pin"
        yield f"Rank {index}: {len(rank.cpus)} thread(s) {where}"
        yield f"  node(s) {format_ids(rank.memory_nodes)}: {report.describe_memory(rank.memory)}"
        yield "  " + " ".join(f"{name}={value}" for name, value in rank.env.items())
    yield f"CPUs kept for the scheduler: {format_ids(plan.reserved_cpus)}"
    yield ""
    yield from report.problem_list(plan.warnings)
