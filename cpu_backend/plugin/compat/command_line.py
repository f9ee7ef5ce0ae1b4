"""The patch of vLLM's argument parser."""

import argparse
import functools
import sys
from collections.abc import Sequence
from typing import Any

from cpu_backend.host import config_file
from cpu_backend.plugin.compat.patching import override, replaced


@functools.cache
def install() -> None:
    """Read the file of --config however it is named, and check what a server was given.

    vLLM ignores `--config=FILE`, and in `vllm serve` every `false` in the file. The platform's
    hook sees a subcommand's parser, but neither the command line nor the result.
    """
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parse = FlexibleArgumentParser.parse_args

    @functools.wraps(parse)
    def parse_and_check(parser: Any, args: Any = None, namespace: Any = None) -> Any:
        from cpu_backend.plugin.server import arguments

        words = list(sys.argv[1:] if args is None else args)
        command = _subcommand(parser, words)
        if "--config-format" not in command._option_string_actions:  # It starts no engine.
            return parse(parser, args, namespace)
        path, words = config_file.extract(words)
        if path is not None:
            words += [config_file.FLAG, path]
        read = functools.partial(arguments.config_flags, command)
        with replaced(parser, "load_config_file", read):
            parsed = parse(parser, words, namespace)
        if arguments.listens(command):
            arguments.check_and_update(command, parsed)
            if args is None:  # vLLM parses other lists, too, to learn its defaults.
                arguments.log_host(parsed)
        return parsed

    override(FlexibleArgumentParser, "parse_args", parse_and_check)


def _subcommand(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.ArgumentParser:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and words and words[0] in action.choices:
            return _subcommand(action.choices[words[0]], words[1:])
    return parser
