"""Where the benchmarks keep what is slow to make, and how they make it only once."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cpu_backend.host.settings import CACHE_DIR, CACHE_SIZE

LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class BenchmarkError(RuntimeError):
    """A measurement that could not be made, with the reason."""


def directory() -> Path:
    """The cache, outside the checkout."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cpu-backend-bench"
    path = Path(os.environ.get("CPU_BACKEND_BENCH_DIR") or default).resolve()
    path.mkdir(parents=True, exist_ok=True)
    return path


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path | int, with_errors: bool = False, cwd: Path | None = None) -> str:
    """Run a program and return its output; on failure, show the end of what it printed."""
    words = [str(word) for word in command]
    if shutil.which(words[0]) is None:
        raise BenchmarkError(f"{words[0]} was not found. Install it and run this again.")
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", cwd=cwd)
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-30:])
        raise BenchmarkError(f"`{' '.join(words)}` exited with {done.returncode}:\n{tail}")
    return done.stdout + done.stderr * with_errors


@contextmanager
def making(target: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `target` on success, so an interruption caches nothing."""
    scratch = target.with_name(f"partial-{target.name}")
    yield scratch
    scratch.replace(target)


@contextmanager
def empty_store(cap: str = "auto") -> Iterator[Path]:
    """Engines that start inside use a new store, so that the first start is cold."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(dir=directory()) as folder:
        os.environ.update({CACHE_DIR: folder, CACHE_SIZE: cap})
        try:
            yield Path(folder)
        finally:
            os.environ.clear()
            os.environ.update(before)


def checkpoint(model: str) -> Path:
    """A local folder with the model's weights, configuration and tokenizer."""
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    wanted = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"]))


def cached(model: str, suffix: str) -> Path:
    """The cache's file for something made from this model."""
    return directory() / f"{model.strip('/').replace('/', '--')}.{suffix}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
