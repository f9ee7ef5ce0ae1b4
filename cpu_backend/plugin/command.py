"""What our commands share when they hand a model and its flags to vLLM."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cpu_backend.errors import Refusal
from cpu_backend.host import checks, config_file


@dataclasses.dataclass(frozen=True)
class Flags:
    """A command line of `vllm serve`."""

    model: str
    options: dict[str, Any]
    """The engine's other options, as far as they differ from the defaults."""


def serve_parser() -> argparse.ArgumentParser:
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser(usage="%(prog)s MODEL [vLLM flags]"))
    parser.set_defaults(model=None)
    return parser


def read_flags(words: Sequence[str], default_model: str | None = None) -> Flags:
    """With the server's own parser, so that its files and abbreviations mean the same here."""
    path, rest = config_file.extract(words)
    with starting("with these flags"):
        from vllm import EngineArgs
        from vllm.entrypoints.common.cli_args import validate_parsed_serve_args

        from cpu_backend.plugin.server.arguments import config_flags

        parser = serve_parser()
        # As in vLLM, the file's flags come after a leading model and before all else.
        lead = rest[:1] if rest and not rest[0].startswith("-") else []
        from_file = config_flags(parser, path) if path else []
        given = parser.parse_args([*lead, *from_file, *rest[len(lead) :]])
        try:
            validate_parsed_serve_args(given)
        except TypeError as error:
            raise ValueError(error) from error
        defaults = vars(parser.parse_args([]))
    if not (model := given.model_tag or given.model or default_model):
        raise Refusal("Name the model: a Hugging Face name, a folder or a GGUF file.")
    names = {field.name for field in dataclasses.fields(EngineArgs)} - {"model"}
    options = {k: v for k, v in vars(given).items() if k in names and v != defaults[k]}
    return Flags(model, options)


@contextmanager
def starting(model: str) -> Iterator[None]:
    """Inside, vLLM logs to standard error, and its complaints become refusals."""
    checks.require_plugin_loaded(os.environ)
    with output_on_stderr():
        from vllm.exceptions import VLLMValidationError
        from vllm.platforms import current_platform

        if not type(current_platform).__module__.startswith("cpu_backend."):
            raise Refusal(
                f"vLLM chose {type(current_platform).__name__}, so this would not run on "
                "cpu-backend. Set CPU_BACKEND=1."
            )
        try:
            yield
        except (OSError, RuntimeError, ValueError, VLLMValidationError) as error:
            raise Refusal(f"vLLM could not start {model}: {error}") from error


@contextmanager
def output_on_stderr() -> Iterator[None]:
    """vLLM and its child processes log to standard output, where only results belong."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
