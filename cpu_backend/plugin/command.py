"""What our commands share when they hand a model and its flags to vLLM."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cpu_backend.errors import Refusal


@contextmanager
def starting(model: str) -> Iterator[None]:
    """Inside, vLLM logs to standard error, and its complaints become refusals."""
    with output_on_stderr():
        from vllm.exceptions import VLLMValidationError
        from vllm.platforms import current_platform

        if not type(current_platform).__module__.startswith("cpu_backend."):
            raise Refusal(
                f"vLLM chose {type(current_platform).__name__}, so this would not run on "
                "cpu-backend. Set CPU_BACKEND=1, and unset VLLM_TARGET_DEVICE and VLLM_PLUGINS."
            )
        try:
            yield
        except (OSError, RuntimeError, ValueError, VLLMValidationError) as error:
            raise Refusal(f"vLLM could not start {model}: {error}") from error


def engine_options(flags: Sequence[str]) -> dict[str, Any]:
    if not flags:
        return {}
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage="%(prog)s MODEL [vLLM flags]"))
    defaults, given = vars(parser.parse_args([])), vars(parser.parse_args(list(flags)))
    options = {name: value for name, value in given.items() if value != defaults[name]}
    if "model" in options:
        raise Refusal("The model was named twice. Give it as the first argument, without --model.")
    return options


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
