"""What `doctor` and `plan` share: their options, and the map of nodes, cores and ranks."""

import argparse
import string
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Core, Machine, Memory
from cpu_backend.host.plan import Plan
from cpu_backend.host.shares import SLOW
from cpu_backend.host.units import format_bytes

_WIDTH = 100
_RANK_MARKS = string.digits + string.ascii_lowercase


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        prog=f"cpu-backend {command}", description=description, allow_abbrev=False
    )
    options.add_argument(
        "--sysroot", type=Path, metavar="DIR", help="read the machine from DIR/proc and DIR/sys"
    )
    options.add_argument("--json", action="store_true", help="print JSON")
    return options


def describe_memory(memory: Memory | None) -> str:
    if memory is None:
        return "memory of unknown size"
    if memory.total == 0:
        return "no memory"
    return f"{format_bytes(memory.available)} of {format_bytes(memory.total)} available"


def machine_map(machine: Machine, plan: Plan | None) -> Iterator[str]:
    """Each node with its cores: a word for each core, a mark for each hardware thread."""
    marks = dict.fromkeys(machine.allowed_cpus, ".")
    if plan is not None:
        marks |= dict.fromkeys(plan.reserved_cpus, "S")
        for index, rank in enumerate(plan.ranks):
            marks |= dict.fromkeys(rank.cpus, _RANK_MARKS[index % len(_RANK_MARKS)])

    def word(core: Core) -> str:
        threads = "".join(marks.get(cpu, "-") for cpu in core.cpus)
        return f"({threads})" if core.speed < SLOW else f"[{threads}]"

    for node in machine.nodes:
        barred = node.has_memory and node.id not in machine.allowed_nodes
        memory = describe_memory(node.memory) + (", not allowed" if barred else "")
        yield f"Node {node.id}: CPUs {format_ids(node.cpus)}; {memory}"
        words = " ".join(word(core) for core in machine.cores if core.cpus[0] in node.cpus)
        yield from _wrap(words, "  ", "  ")
    yield "[ ] core   ( ) slow core   0 thread of rank 0   S scheduler   . free   - not allowed"


def problem_list(problems: Sequence[str]) -> Iterator[str]:
    yield "Problems" if problems else "No problems found."
    for problem in problems:
        yield from _wrap(problem, "  * ", "    ")


def _wrap(text: str, first: str, rest: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )
