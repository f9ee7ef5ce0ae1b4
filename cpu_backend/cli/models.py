"""Serve several models on one port. FILE maps each name to the keys of vLLM's --config."""

import argparse
import json
import logging
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from typing import Any

from cpu_backend.cli.bench_table import table
from cpu_backend.errors import Refusal
from cpu_backend.host import access, checks, openmp
from cpu_backend.host.detect import read_machine
from cpu_backend.host.machine import Machine
from cpu_backend.host.placement import place
from cpu_backend.host.units import format_bytes
from cpu_backend.plugin.member import Member
from cpu_backend.router import budget, forks, models_file
from cpu_backend.router.budget import Budget


def serve(argv: Sequence[str]) -> int:
    import uvloop

    from cpu_backend.router import serving

    parser = _parser()
    options, rest = parser.parse_known_args([_with_dashes(word) for word in argv])
    if rest:
        parser.error(f"{rest[0].partition('=')[0]} does not go with --models: see --help")
    entries, keys = models_file.read(options.models), access.api_keys(options.api_key, os.environ)
    machine = read_machine()
    if obstacles := checks.obstacles(machine, os.environ, ranks=1, is_here=True):
        raise Refusal(obstacles[0])
    if options.ssl_certfile or options.ssl_keyfile:
        _check_certificate(options.ssl_certfile or "", options.ssl_keyfile)
    http = {
        "access_log": not options.disable_uvicorn_access_log,
        "timeout_graceful_shutdown": options.shutdown_timeout,
        "ssl_keyfile": options.ssl_keyfile,
        "ssl_certfile": options.ssl_certfile,
    }
    with _bind(options.host or access.LOOPBACK, options.port) as listener:
        members = forks.plan(entries, machine)
        shares = budget.divide(members, _available(machine))
        print("\n".join(_as_text(members, shares)), flush=True)
        logging.basicConfig(level="INFO", format="(Router) %(levelname)s %(asctime)s %(message)s")
        port = serving.Port(listener, keys, options.allowed_origins, http)
        uvloop.run(serving.serve(entries, members, shares, port))
    return 0


def plan(path: str, machine: Machine) -> tuple[dict[str, Any], list[str], list[str]]:
    """For `cpu-backend plan`: the JSON, the text, and the problems."""
    members = forks.plan(models_file.read(path), machine)
    try:
        shares, problems = budget.divide(members, _available(machine)), []
    except Refusal as refusal:
        shares, problems = None, [str(refusal)]
    models = {
        each.name: {
            "asleep_bytes": each.resting_bytes,
            "least_bytes": each.least_bytes,
            "share_bytes": shares and shares.shares[each.name],
        }
        for each in members
    }
    verdict = {"fits": shares is not None, "all_stay_awake": bool(shares and shares.all_stay_awake)}
    return {"models": models, **verdict}, list(_as_text(members, shares)), problems


def _as_text(members: Sequence[Member], shares: Budget | None) -> Iterator[str]:
    def row(each: Member) -> list[str]:
        share = format_bytes(shares.shares[each.name]) if shares else "-"
        return [each.name, *map(format_bytes, (each.resting_bytes, each.least_bytes)), share]

    yield table(["model", "asleep", "awake, at least", "its share"], [row(m) for m in members])
    if shares is None:
        yield "They do not fit."
    elif shares.all_stay_awake:
        yield f"All can be awake at once, in {format_bytes(shares.available)}."
    else:
        yield f"They take turns in {format_bytes(shares.available)}: the longest unused one sleeps."


def _available(machine: Machine) -> int:
    memory = place(machine, 1, openmp.settle()).ranks[0].memory
    if memory is None:
        raise Refusal("The size of this machine's memory is not known.")
    return memory.available


def _check_certificate(certificate: str, key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except OSError as error:
        raise Refusal(
            f"--ssl-certfile and --ssl-keyfile cannot be used: {error}. Name two PEM files."
        ) from None


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Refusal(f"{host}, port {port}: {error}. Choose another --host or --port.") from None
    return listener


def _with_dashes(word: str) -> str:
    """vLLM takes --api_key for --api-key."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else word


def _origins(text: str) -> list[str]:
    origins = json.loads(text)
    if not isinstance(origins, list):
        raise ValueError(text)
    return origins


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cpu-backend serve",
        description=__doc__,
        epilog="All of vLLM's other flags go into the file.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--models", required=True, metavar="FILE")
    add("--host", help=f"default: {access.LOOPBACK}")
    add("--port", type=int, default=8000)
    add("--api-key", nargs="+", action="extend", metavar="KEY", help="default: VLLM_API_KEY")
    add("--ssl-certfile", metavar="FILE")
    add("--ssl-keyfile", metavar="FILE")
    add("--allowed-origins", type=_origins, default=["*"], metavar="JSON", help="a list, for CORS")
    add("--shutdown-timeout", type=int, default=0, metavar="SECONDS", help="for open requests")
    add("--disable-uvicorn-access-log", action="store_true")
    return parser
