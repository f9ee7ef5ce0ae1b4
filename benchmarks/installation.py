"""Starts an engine of this or another installation of cpu-backend, in that one's own Python."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from benchmarks.workspace import BenchmarkError, directory, say

_SIDE = Path(__file__).with_name("side.py")


class Call(Protocol):
    def __call__(self, name: str, *arguments: object) -> Any:
        """One of the calls that side.py lists."""


@contextmanager
def start(
    python: str, model: str, flags: Sequence[str], env: Mapping[str, str] | None = None
) -> Iterator[Call]:
    """Each engine has an empty store of its own. The first call waits for it to start."""
    say(f"Starting vLLM in {python}: {model} {' '.join(flags)}")
    model = os.path.abspath(model) if os.path.isdir(model) else model
    with tempfile.TemporaryDirectory(dir=directory()) as store:
        environ = {**os.environ, **(env or {}), "CPU_BACKEND_CACHE_DIR": store}
        environ.pop("PYTHONPATH", None)
        with subprocess.Popen(
            [os.path.abspath(python), "-P", _SIDE, model, *flags],
            cwd=store,  # This and -P keep the checkout off its path, and off its children's.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environ,
        ) as engine:

            def call(name: str, *arguments: object) -> Any:
                assert engine.stdin is not None and engine.stdout is not None
                print(json.dumps([name, *arguments]), file=engine.stdin, flush=True)
                if not (answer := engine.stdout.readline()):
                    raise BenchmarkError(f"The engine in {python} has ended. See its log above.")
                return json.loads(answer)

            yield call
