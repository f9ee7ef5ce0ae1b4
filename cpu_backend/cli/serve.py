"""Start `vllm serve` with the planned environment. All other arguments go to vLLM."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cpu_backend.cli import server_flags
from cpu_backend.cli.launch import Command, become, supervise
from cpu_backend.errors import Refusal
from cpu_backend.host import checks
from cpu_backend.host import settings as names
from cpu_backend.host.detect import read_machine
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.isa import select_variant
from cpu_backend.host.servers import Server, one_server, server_per_node


def main(argv: Sequence[str]) -> int:
    if any(word.partition("=")[0] == "--models" for word in argv):
        from cpu_backend.cli import models

        return models.serve(argv)
    parser = _parser()
    options, flags = parser.parse_known_args(argv)
    if not flags:
        parser.error("name the model to serve")
    if options.sysroot and not options.dry_run:
        parser.error("--sysroot describes another machine, so it needs --dry-run")
    checks.require_plugin_loaded(os.environ)
    checks.require_valid_values(os.environ)
    machine, settings = read_machine(options.sysroot), names.read_settings()
    select_variant(machine, names.requested_isa())
    configured = server_flags.configured(flags)
    ranks = server_flags.local_ranks([*configured, *flags])
    if options.per_node:
        servers = server_per_node(machine, ranks, settings)
    else:
        servers = [one_server(machine, ranks, settings)]

    vllm = _vllm(required=not options.dry_run)
    numbered = server_flags.number_replicas(flags, configured, len(servers))
    commands = [
        Command((vllm, "serve", *own_flags), server.env)
        for server, own_flags in zip(servers, numbered, strict=True)
    ]
    if options.numactl or options.per_node:
        commands = _confine(commands, servers, probe=options.sysroot is None)
    if options.dry_run:
        print("\n".join(command.as_shell() for command in commands))
        return 0
    for command in commands:
        shown = replace(command, argv=tuple(server_flags.without_secrets(command.argv)))
        print(shown.as_shell(), file=sys.stderr, flush=True)
    if len(commands) == 1:
        become(commands[0])
    return supervise(commands)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cpu-backend serve",
        usage="%(prog)s [--numactl] [--per-node] [--dry-run] MODEL [vLLM flags]\n"
        "       %(prog)s --models FILE [--help]",
        description=__doc__,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--numactl", action="store_true", help="confine the whole server with numactl")
    add("--per-node", action="store_true", help="one replica on each NUMA node, from --port up")
    add("--dry-run", action="store_true", help="print the commands, and start nothing")
    add("--sysroot", type=Path, metavar="DIR", help="with --dry-run: plan for the machine in DIR")
    return parser


def _confine(commands: list[Command], servers: list[Server], probe: bool) -> list[Command]:
    """Put each command under numactl or, where that cannot work, under a plain affinity."""
    pairs = list(zip(commands, servers, strict=True))
    failures = (_probe(_numactl(server)) for server in servers if probe)
    if failure := next(filter(None, failures), None):
        print(f"cpu-backend: {failure}; using plain CPU affinity instead.", file=sys.stderr)
        return [replace(command, cpus=server.cpus) for command, server in pairs]
    return [replace(command, argv=_numactl(server) + command.argv) for command, server in pairs]


def _numactl(server: Server) -> tuple[str, ...]:
    cpus, nodes = format_ids(server.cpus), format_ids(server.memory_nodes)
    return ("numactl", f"--physcpubind={cpus}", f"--membind={nodes}")


def _probe(prefix: Sequence[str]) -> str | None:
    """Why this numactl command cannot work here, if it cannot."""
    try:
        done = subprocess.run(
            [*prefix, sys.executable, "-ISc", ""], capture_output=True, text=True, check=False
        )
    except OSError:
        return "numactl is not installed (on Debian: apt install numactl)"
    cause = done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
    return f"numactl does not work here ({cause})" if done.returncode else None


def _vllm(required: bool) -> str:
    """The `vllm` of our own environment, which need not be the active one."""
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = shutil.which("vllm", path=path)
    if found is None and required:
        raise Refusal("The vllm command is not installed. Install cpu-backend again with pip.")
    return found or "vllm"
