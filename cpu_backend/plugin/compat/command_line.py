"""Wrappers of vLLM's argument parser. patches.py gives the reasons."""

import argparse
import sys
from collections.abc import Sequence
from contextvars import ContextVar

from cpu_backend.host import config_file
from cpu_backend.plugin.compat.patching import Original

_command: ContextVar[argparse.ArgumentParser | None] = ContextVar("command", default=None)
"""The subcommand that is being parsed, if it starts an engine."""


def parse_and_check(
    parse: Original,
    parser: argparse.ArgumentParser,
    args: Sequence[str] | None = None,
    namespace: argparse.Namespace | None = None,
) -> argparse.Namespace:
    from cpu_backend.plugin.server import arguments

    words = list(sys.argv[1:] if args is None else args)
    command = _subcommand(parser, words)
    if "--config-format" not in command._option_string_actions:  # It starts no engine.
        return parse(parser, args, namespace)
    path, words = config_file.extract(words)
    if path is not None:
        words += [config_file.FLAG, path]
    token = _command.set(command)
    try:
        parsed = parse(parser, words, namespace)
    finally:
        _command.reset(token)
    if arguments.listens(command):
        arguments.check_and_update(command, parsed)
        if args is None:  # vLLM parses other lists, too, to learn its defaults.
            arguments.log_host(parsed)
    return parsed


def read_config_file(read: Original, parser: argparse.ArgumentParser, path: str) -> list[str]:
    from cpu_backend.plugin.server import arguments

    command = _command.get()
    return read(parser, path) if command is None else arguments.config_flags(command, path)


def _subcommand(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.ArgumentParser:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and words and words[0] in action.choices:
            return _subcommand(action.choices[words[0]], words[1:])
    return parser
