"""Settings and fixtures for the whole suite. Nothing here imports torch or vLLM until asked to."""

import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.engine.hub import download
from tests.engine.servers import Server, server

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
# Two test processes share the cores, so their engines must not spin. Servers keep the default.
os.environ["OMP_WAIT_POLICY"] = "passive"
# Nor must one engine's threads depend on what the other process happens to be doing.
os.environ["CPU_BACKEND_SHARE_CORES"] = "0"


def pytest_configure(config: pytest.Config) -> None:
    """The suite has a store of its own, which starts empty."""
    folder = tempfile.TemporaryDirectory(prefix="cpu-backend-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.update(CPU_BACKEND_CACHE_DIR=folder.name, CPU_BACKEND_CACHE_SIZE="auto")


@pytest.fixture(scope="module", autouse=True)
def thaw() -> Iterator[None]:
    """Lets the garbage go that was still alive when an engine of this file froze the heap."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def smol_downloaded(request: pytest.FixtureRequest) -> None:
    """For the files that start the 135M model through commands of their own."""
    if model := getattr(request.module, "SMOL", None):
        download(model)


@pytest.fixture(scope="session")
def shared_dir() -> Path:
    """Outside data, which is kept beside the checkout."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        pytest.skip(f"{path} is absent")
    return path


@pytest.fixture(scope="session")
def smol_server() -> Iterator[Server]:
    """A plain `vllm serve` of the 135M model, with no flags or variables."""
    from tests.engine.support import SMOL

    with server(SMOL) as running:
        yield running


@pytest.fixture(scope="session")
def worded_model(tmp_path_factory: pytest.TempPathFactory) -> str:
    """A small model with a tokenizer, which a server's log-probabilities need."""
    from transformers import AutoTokenizer

    from tests.engine.support import GPT2
    from tests.models import small

    folder = small.small_model(tmp_path_factory.mktemp("worded"), "qwen3")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder
