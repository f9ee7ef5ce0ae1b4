"""Start commands on given CPUs: one in place of this process, or several under its watch."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from cpu_backend.host.idlist import format_ids

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Command:
    """`env` adds to the environment. `cpus` is a plain affinity, for when numactl cannot serve."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cpus: frozenset[int] | None = None

    def as_shell(self) -> str:
        """A line that does the same when it is pasted into a shell."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        affinity = ["taskset", "-c", format_ids(self.cpus)] if self.cpus else []
        return " ".join([*variables, *affinity, shlex.join(self.argv)])


def become(command: Command) -> NoReturn:
    """Replace this process, so that signals and the exit status need no go-between."""
    _set_affinity(command)
    os.execvpe(command.argv[0], command.argv, os.environ | command.env)


def supervise(commands: Sequence[Command]) -> int:
    """Run all and pass signals on. The first to end stops the rest, and gives the exit status."""
    running: dict[int, subprocess.Popen[bytes]] = {}
    received: list[int] = []

    def send(number: int) -> None:
        for pid in list(running):
            os.kill(pid, number)

    def forward(number: int, _frame: object) -> None:
        received.append(number)
        send(number)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves SIGHUP
            signal.signal(number, forward)
    for command in commands:
        child = _start(command)
        running[child.pid] = child
        if received:
            send(received[0])
            break

    statuses: list[int] = []
    while running:
        # The child stays a zombie until it is out of `running`, so its id cannot be reused.
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        if ended.si_pid not in running:  # as a container's first process, we inherit orphans
            os.waitpid(ended.si_pid, 0)
            continue
        statuses.append(running.pop(ended.si_pid).wait())
        if len(statuses) == 1 and running and not received:
            print(f"cpu-backend: a replica ended with {statuses[0]}; stopping all", file=sys.stderr)
            send(signal.SIGTERM)
    return statuses[0] if statuses[0] >= 0 else 128 - statuses[0]


def _start(command: Command) -> subprocess.Popen[bytes]:
    def prepare() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # in case we are killed outright
        _set_affinity(command)

    # In a session of its own, a child hears Ctrl-C once, from us, and not from the terminal too.
    return subprocess.Popen(
        command.argv, env=os.environ | command.env, start_new_session=True, preexec_fn=prepare
    )


def _set_affinity(command: Command) -> None:
    if command.cpus:
        os.sched_setaffinity(0, command.cpus)
