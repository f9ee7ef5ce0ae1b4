"""cpu-backend's side: one `vllm.LLM` in a process of its own.

Starting an engine changes its process's environment and threads. Keeping that out of the process
that launches llama.cpp means the peer inherits none of it.
"""

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import psutil

from benchmarks.workspace import say
from cpu_backend.plugin.benchmark import WARM_UP, Engine
from cpu_backend.plugin.benchmark_start import open_engine

T = TypeVar("T")

# The formats, and the flags that select them: nothing else departs from vLLM's defaults.
FORMATS = {
    "16-bit": (),
    "8-bit": ("--quantization", "cpu_int8"),
    "4-bit": ("--quantization", "cpu_int4"),
}

# These two live in the engine's process.
_cleanup = ExitStack()
_engine: Engine


class Remote:
    def __init__(self, pool: ProcessPoolExecutor, start: dict[str, Any]) -> None:
        self._pool = pool
        self.import_seconds: float = start["import_seconds"]
        self.load_seconds: float = start["load_seconds"]
        caller = psutil.Process(start["pid"])
        self.processes = [caller, *caller.children(recursive=True)]

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(engine, *arguments)`, in the engine's process."""
        return self._pool.submit(_call, function, *arguments).result()


@contextmanager
def start(model: str, flags: Sequence[str], warm_up: bool = True) -> Iterator[Remote]:
    say(f"Starting vLLM: {model} {' '.join(flags)}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            remote = Remote(pool, pool.submit(_open, model, flags).result())
            if warm_up:
                remote.call(Engine.run, WARM_UP)
            yield remote
        finally:
            pool.submit(_close).result()


def _open(model: str, flags: Sequence[str]) -> dict[str, Any]:
    global _engine
    os.dup2(2, 1)
    began = time.perf_counter()
    importlib.import_module("vllm.entrypoints.llm")
    imported = time.perf_counter()
    _engine = _cleanup.enter_context(open_engine(model, flags))
    loaded = time.perf_counter()
    return {
        "pid": os.getpid(),
        "import_seconds": imported - began,
        "load_seconds": loaded - imported,
    }


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(_engine, *arguments)


def _close() -> None:
    _cleanup.close()
