"""Makes each model's processes, as forks of one process that has imported vLLM."""

import multiprocessing
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from cpu_backend.errors import Refusal
from cpu_backend.host.machine import Machine
from cpu_backend.plugin import member
from cpu_backend.plugin.member import Member
from cpu_backend.router.models_file import Entry

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["cpu_backend.plugin.server.preload"])


def plan(entries: Sequence[Entry], machine: Machine) -> list[Member]:
    """All keys are checked before any model is looked for. Planning changes vLLM's globals."""
    with ProcessPoolExecutor(1, CONTEXT, max_tasks_per_child=1) as pool:
        try:
            options = {entry.name: entry.options for entry in entries}
            commands = pool.submit(member.read_commands, options).result()
            counts = Counter(name for command in commands for name in command.names)
            if repeated := [name for name, count in counts.items() if count > 1]:
                raise Refusal(
                    f"{repeated[0]!r} names more than one model or adapter. Rename all but one."
                )
            return [pool.submit(member.plan, command, machine).result() for command in commands]
        except BrokenProcessPool:
            raise Refusal(
                "The process that plans the models has died. See the log above, or run "
                "`cpu-backend doctor`."
            ) from None
