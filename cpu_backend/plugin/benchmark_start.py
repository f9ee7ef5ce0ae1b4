"""Starts an engine for timed workloads, from the flags of `vllm serve`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from cpu_backend.errors import Refusal
from cpu_backend.plugin import command
from cpu_backend.plugin.benchmark import Engine


def open_engine(model: str, flags: Sequence[str] = ()) -> AbstractContextManager[Engine]:
    return engine_for(command.read_flags([model, *flags]))


@contextmanager
def engine_for(flags: command.Flags) -> Iterator[Engine]:
    """An engine with `vllm.LLM`'s defaults, changed only by these flags."""
    with command.output_on_stderr():
        with command.starting(flags.model):
            from vllm import LLM, EngineArgs
            from vllm.exceptions import VLLMValidationError

            if EngineArgs(flags.model, **flags.options).create_model_config().is_encoder_decoder:
                raise Refusal("It needs sound or images, and this command sends only text.")
            llm = LLM(flags.model, **flags.options)
        try:
            yield Engine(llm)
        except VLLMValidationError as error:
            raise Refusal(f"vLLM rejected the request: {error}") from error
        finally:
            llm.llm_engine.engine_core.shutdown()
