"""The server's command line: closed defaults, and no option that is ignored without a word."""

import argparse
import json
import os
import secrets
from typing import Any

from vllm.logger import configure_logging_from_args, init_logger

from cpu_backend.errors import Refusal
from cpu_backend.host import checks, config_file
from cpu_backend.host.access import LOOPBACK, api_keys
from cpu_backend.plugin.server import kv_events

logger = init_logger(f"vllm.{__name__}")

_QUOTED_SWITCHES = {"true": True, "yes": True, "false": False, "no": False}
# A request passes them from the last to the first.
_MIDDLEWARE = (
    "cpu_backend.plugin.server.probes.Probes",
    "cpu_backend.plugin.server.auth.RequireKey",
)


def listens(parser: argparse.ArgumentParser) -> bool:
    """Whether it is one of vLLM's commands that open a port, and not a program of the user's."""
    return _is_http(parser) or _is_batch(parser) or _is_grpc(parser)


def _is_http(parser: argparse.ArgumentParser) -> bool:
    return any(group.title == "Frontend" for group in parser._action_groups)


def _is_batch(parser: argparse.ArgumentParser) -> bool:
    return any(group.title == "BatchFrontend" for group in parser._action_groups)


def _is_grpc(parser: argparse.ArgumentParser) -> bool:
    return parser.description == "vLLM gRPC Server"


def set_defaults(parser: argparse.ArgumentParser) -> None:
    if _is_http(parser):  # The user's own middleware is appended to the default.
        parser.set_defaults(host=LOOPBACK, middleware=list(_MIDDLEWARE))
        # With vLLM's seed of 0, all replicas would answer an unseeded prompt alike.
        parser.set_defaults(seed=secrets.randbits(32))
    elif _is_batch(parser):  # It falls back on --url where --host is not given.
        parser.set_defaults(url=LOOPBACK)
    elif _is_grpc(parser):
        parser.set_defaults(host=LOOPBACK)


def config_flags(parser: argparse.ArgumentParser, path: str) -> list[str]:
    """The command line that the file of --config stands for."""
    return as_words(parser, config_file.read(path), f"--config {path}")


def as_words(parser: argparse.ArgumentParser, options: dict[str, Any], source: str) -> list[str]:
    words = []
    for flag, given in options.items():
        is_switch = getattr(parser._option_string_actions.get(flag), "nargs", None) == 0
        value = _QUOTED_SWITCHES.get(str(given).lower(), given) if is_switch else given
        if value is False:
            words += _switch_off(parser, flag, source)
        elif value is True:
            words.append(flag)
        elif isinstance(value, list):
            words += [flag, *map(_word, value)] if value else []
        else:
            words += [flag, _word(value)]
    return words


def _word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _switch_off(parser: argparse.ArgumentParser, flag: str, source: str) -> list[str]:
    actions, name = parser._option_string_actions, flag.removeprefix("--")
    if f"--no-{name}" in actions:
        return [f"--no-{name}"]
    if "." in name:
        return [flag, "false"]
    action = actions.get(flag)
    if action is None or action.nargs not in (0, argparse.OPTIONAL):
        raise Refusal(
            f"{source} sets {name} to false, but vLLM has no such switch. Correct its "
            "name, or put the value in quotes if it is text."
        )
    if flag in getattr(action, "negative_option_strings", ()):
        return [action.option_strings[0]]
    return []  # A switch without an opposite is off unless it is given.


def check_and_update(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Complete the parsed arguments of a command that listens."""
    args.host = args.host or getattr(args, "url", None) or LOOPBACK
    kv_events.default_to_loopback(args.kv_events_config)  # Before another process gets a copy.
    keys = api_keys(getattr(args, "api_key", None), os.environ)
    if _is_http(parser):
        args.api_key = keys or None
    if keys and (getattr(args, "grpc", False) or _is_grpc(parser)):
        raise Refusal(
            "vLLM's gRPC server checks no key, so it would answer anyone. Serve HTTP, or remove "
            "--api-key and VLLM_API_KEY and guard the port by other means."
        )
    if _is_http(parser):
        checks.require_python_frontend(os.environ)
    if getattr(args, "data_parallel_multi_port_external_lb", False):
        raise Refusal(
            "--data-parallel-multi-port-external-lb spreads experts over replicas, which "
            "cpu-backend cannot do. For a port to each replica, use `cpu-backend serve --per-node`."
        )


def log_host(args: argparse.Namespace) -> None:
    elsewhere = getattr(args, "uds", None) or getattr(args, "headless", False)
    if args.host == LOOPBACK and not elsewhere and getattr(args, "enable_metrics", True):
        configure_logging_from_args(args)  # The command would do this next.
        logger.info(
            "Listening on %s, which only this machine or container reaches. To open the port, "
            "pass --host 0.0.0.0%s.",
            LOOPBACK,
            ", and guard it with --api-key" if hasattr(args, "api_key") else "",
        )
