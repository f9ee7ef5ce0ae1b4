"""The facts about this machine that a report needs."""

import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.llama_build import SDIST
from benchmarks.workspace import run

# The commands of the environment that this interpreter belongs to.
COMMANDS = Path(sys.executable).parent


def _cpuinfo(field: str) -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for name, _, value in lines if name.strip() == field), "")


def describe() -> dict[str, Any]:
    plan = json.loads(run(COMMANDS / "cpu-backend", "plan", "--json"))
    return {
        "cpu": _cpuinfo("model name") or platform.machine(),
        # llama.cpp also gets any core that we keep for the scheduler.
        "cores": len(plan["ranks"][0]["cpus"]) + len(plan["reserved_cpus"]),
        "vllm": version("vllm"),
        "llama.cpp": SDIST,
    }
