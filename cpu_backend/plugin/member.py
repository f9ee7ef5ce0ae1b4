"""One of several models behind a port. These functions run in forks of `server/preload.py`."""

import atexit
import difflib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NoReturn

import psutil

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.host.machine import Machine
from cpu_backend.plugin import command

ORDER_HEADER = "x-cpu-backend-order"
# What a rank and its HTTP server hold beside the shared import, with a margin for the plan's error.
_PROCESS_BYTES = 320 * 2**20


@dataclass(frozen=True)
class Command:
    names: list[str]
    """That of the entry, then its aliases and adapters."""
    words: list[str]
    """For `vllm serve`."""


@dataclass(frozen=True)
class Member:
    """The sizes are of all its ranks."""

    command: Command
    import_bytes: int
    resting_bytes: int
    """What it keeps while it sleeps."""
    least_bytes: int
    most_bytes: int
    """More would go unused."""
    is_sized_by_user: bool

    @property
    def name(self) -> str:
        return self.command.names[0]


def read_commands(entries: Mapping[str, dict[str, Any]]) -> list[Command]:
    """From each name's options. vLLM's own parser checks them."""
    return [_read_command(name, options) for name, options in entries.items()]


def _read_command(name: str, options: dict[str, Any]) -> Command:
    def refuse(message: str) -> NoReturn:
        raise Refusal(f"In the models file, {name!r} has a fault: {message}")

    with command.starting(name):
        from cpu_backend.plugin.server.arguments import as_words

        parser = command.serve_parser()
        parser.error = refuse  # type: ignore[method-assign]
        known = [*parser._option_string_actions, "--idle-seconds"]
        for flag in options:
            if flag.partition(".")[0] not in known or flag == "--help":
                close = difflib.get_close_matches(flag, known, 1)
                cure = f"Is it {close[0][2:]}?" if close else "See `vllm serve --help=all`."
                refuse(f"there is no key {flag[2:]}. {cure}")
        aliases = options.get("--served-model-name", [])
        aliases = [str(each) for each in (aliases if isinstance(aliases, list) else [aliases])]
        names = list(dict.fromkeys([name, *aliases]))
        flags = options | {"--served-model-name": names}
        words = [str(flags.pop("--model")), *as_words(parser, flags, f"The entry {name!r}")]
        adapters = parser.parse_args(words).lora_modules or []
    return Command([*names, *(adapter.name for adapter in adapters)], words)


def plan(own: Command, machine: Machine) -> Member:
    from cpu_backend.plugin.planning import plan_model

    name = own.names[0]
    try:
        model = plan_model(command.read_flags(own.words), machine, timed=False)
    except Refusal as refusal:
        raise Refusal(f"{name}: {refusal}") from None
    if model.cache is None:
        raise Refusal(f"{name}: {model.obstacle}")
    demand, ranks = model.demand, len(model.placement.ranks)
    fixed = demand.fixed - model.process_bytes + _PROCESS_BYTES
    if model.is_sized_by_user:
        least = most = fixed + model.cache.size
    else:  # A server gives half of what is spare to its cache, and to a drafter that it chooses.
        least = fixed - model.optional_bytes + demand.one_request
        most = fixed + model.optional_bytes + 2 * max(demand.all_requests, model.request_bytes)
    resting = fixed - (demand.weights + model.optional_bytes if _sleep_frees_weights() else 0)
    least = max(least, resting)
    sizes = (ranks * resting, ranks * least, ranks * max(least, most))
    return Member(own, model.import_bytes, *sizes, model.is_sized_by_user)


def _sleep_frees_weights() -> bool:
    """They rest in the store, or else in temporary files. Either may be in memory itself."""
    folder = (settings.cache_dir() if settings.cache_size() else Path(gettempdir())).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is None or nearest.fstype not in ("tmpfs", "ramfs")


def serve(planned: Member, share: int, socket: str) -> None:
    """An ordinary `vllm serve`, which sees only its share of the memory."""
    from vllm.entrypoints.cli.main import main

    os.setsid()  # It hears of Ctrl-C from the router, and can be ended with all its processes.
    threading.Thread(target=_end_with_router, daemon=True).start()
    os.environ.pop(settings.API_KEY, None)
    os.environ.setdefault(settings.SOCKET_FOLDER, os.path.dirname(socket))
    if not planned.is_sized_by_user:
        os.environ[settings.REPLICA_MEMORY] = f"{share - _PROCESS_BYTES // 2 >> 20}MiB"
    own = ["--uds", socket, "--disable-uvicorn-access-log"]
    own += ["--middleware", "cpu_backend.plugin.server.sleep_control.SleepControl"]
    sys.argv = ["vllm", "serve", *planned.command.words, *own]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and they stop the engine.


def _end_with_router() -> None:
    if router := multiprocessing.parent_process():
        router.join()
        os.kill(os.getpid(), signal.SIGTERM)
