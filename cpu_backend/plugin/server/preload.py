"""Imports all that a server needs, so that the servers that are forked afterwards share it."""

import importlib
import io
import sys
from contextlib import redirect_stdout, suppress

from cpu_backend.plugin import command
from cpu_backend.plugin.server import footprint

_MODULES = (
    "cpu_backend.plugin.config.defaults",
    "cpu_backend.plugin.planning",
    "cpu_backend.plugin.scheduler",
    "cpu_backend.plugin.worker",
    "transformers.generation.utils",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
    "vllm.entrypoints.launchers.app",
    "vllm.entrypoints.openai.decisions.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.serve.instrumentator.metrics",
    "vllm.entrypoints.serve.lora.api_router",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.model_executor.models.bert",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
)

with command.output_on_stderr():
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "--version"]  # It loads the plugins, and makes every command's parser.
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        main()
    for module in _MODULES:
        importlib.import_module(module)
footprint.drop_gpu_code()
