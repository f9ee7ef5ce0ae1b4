"""Show where each rank's threads and memory would go, and what a model needs."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cpu_backend.cli import report
from cpu_backend.cli.findings import examine
from cpu_backend.host import checks, openmp
from cpu_backend.host.detect import read_machine
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.plan import Plan
from cpu_backend.host.units import format_bytes

if TYPE_CHECKING:  # Without a model, this command needs neither torch nor vLLM.
    from cpu_backend.plugin.planning import ModelPlan


def main(argv: Sequence[str]) -> int:
    parser = report.parser("plan", __doc__)
    parser.usage = "%(prog)s [--json] [--sysroot DIR] [--ranks N | --models FILE | MODEL [flags]]"
    parser.add_argument(
        "--ranks",
        type=int,
        default=1,
        metavar="N",
        help="tensor x pipeline x data-parallel ranks on this machine (default: 1)",
    )
    parser.add_argument("--models", metavar="FILE", help="that of `cpu-backend serve --models`")
    options, rest = parser.parse_known_args(argv)
    if options.models is not None and (rest or options.ranks != 1):
        parser.error("with --models, all models and their flags go into the file")
    if rest and options.ranks != 1:
        parser.error("with a model, give --tensor-parallel-size and its kin in place of --ranks")
    checks.require_valid_values(os.environ)
    settings = openmp.settle()
    machine, is_here = read_machine(options.sysroot), options.sysroot is None
    if rest:
        from cpu_backend.plugin.command import read_flags
        from cpu_backend.plugin.planning import plan_model

        model = plan_model(read_flags(rest), machine, timed=is_here)
        plan = model.placement
    else:
        model, plan = None, place(machine, options.ranks, settings)
    problems = [*examine(machine, is_here, len(plan.ranks)).problems, *plan.warnings]
    problems += [model.obstacle] if model and model.obstacle else []
    needs = {"model": _model_as_json(model)} if model else {}
    lines = list(_model_as_text(model)) if model else []
    if options.models is not None:
        from cpu_backend.cli import models

        needs, lines, obstacles = models.plan(options.models, machine)
        problems += obstacles
    plan = replace(plan, warnings=tuple(dict.fromkeys(problems)))
    if options.json:
        print(json.dumps(_as_json(machine, plan) | needs))
    else:
        print("\n".join(_as_text(machine, plan, lines)))
    return 0


def _model_as_json(model: "ModelPlan") -> dict[str, Any]:
    return {
        "weights_bytes": model.demand.weights,
        "kv_bytes_per_request": model.request_bytes,
        "working_bytes": model.demand.fixed - model.demand.weights,
        "fits": model.cache is not None,
        "decode_tokens_per_s": model.decode_tokens_per_second,
        "drafter": {"name": model.drafter, "bytes": model.demand.drafter},
    }


def _model_as_text(model: "ModelPlan") -> Iterator[str]:
    demand = model.demand
    sizes = {
        "weights": demand.weights,
        "working memory, with the processes": demand.working,
        "LoRA adapters": demand.adapters,
        "images and sound": demand.media,
        "drafter": demand.drafter,
        f"KV cache for a request of {model.request_tokens:,} tokens": model.request_bytes,
    }
    yield "The model needs, on each rank:"
    yield from (f"  {format_bytes(size):>11}  {name}" for name, size in sizes.items() if size)
    if model.cache is None:
        yield "It does not fit."
    else:
        yield f"It fits. KV cache: {format_bytes(model.cache.size)} ({model.cache.reason})."
    if rate := model.decode_tokens_per_second:
        yield f"This machine's memory bandwidth allows one stream up to {rate:.1f} tokens/s."
    yield f"Drafter: {model.drafter}."


def _as_json(machine: Machine, plan: Plan) -> dict[str, Any]:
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
        "inherited_memory_policy": machine.policy.kind if machine.policy else None,
        "problems": plan.warnings,
    }


def _as_text(machine: Machine, plan: Plan, about_models: list[str]) -> Iterator[str]:
    yield from report.machine_map(machine, plan)
    yield ""
    for index, rank in enumerate(plan.ranks):
        where = f"on CPUs {format_ids(rank.cpus)}" if plan.pin else "that we do not pin"
        yield f"Rank {index}: {len(rank.cpus)} thread(s) {where}"
        nodes = f"node(s) {format_ids(rank.memory_nodes)}"
        if machine.policy:
            nodes += f", by the inherited policy ({machine.policy.kind})"
        yield f"  {nodes}: {report.describe_memory(rank.memory)}"
        yield "  " + " ".join(f"{name}={value}" for name, value in rank.env.items())
    yield f"CPUs kept for the scheduler: {format_ids(plan.reserved_cpus)}"
    yield ""
    if about_models:
        yield from (*about_models, "")
    yield from report.problem_list(plan.warnings)
