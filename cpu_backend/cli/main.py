"""The `cpu-backend` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from cpu_backend.errors import Refusal
from cpu_backend.host.versions import version_of

# Each is a module of this package with `main(argv) -> int`, imported only when it is asked for.
_COMMANDS = {
    "doctor": "describe this machine, its problems and their cures",
    "plan": "show where each rank's threads and memory would go, and what a model needs",
    "serve": "start vllm serve with the planned environment",
    "bench": "measure a model's speed against this machine's limits",
    "export": "write a quantized model that serves on any machine",
    "cache": "list, verify or prune the store of packed weights",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="cpu-backend", description="Serve models with vLLM on CPUs."
    )
    version = version_of("cpu-backend") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        status: int = importlib.import_module(f"cpu_backend.cli.{command}").main(arguments[1:])
        sys.stdout.flush()
    except Refusal as refusal:
        print(f"cpu-backend: {refusal}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `cpu-backend doctor | head`; Python flushes once more on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
