"""Real servers on one store."""

import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from benchmarks.start import weight_memory
from cpu_backend.store import Store
from tests.engine.starts import started
from tests.engine.support import SMOL, errors, reference_logprobs, server, tiny_model

pytestmark = pytest.mark.full

FLAGS = ("--quantization", "cpu_int4", "--max-model-len", "256", "--max-num-seqs", "8")


def answer(running):
    client = openai.OpenAI(base_url=f"{running.url}/v1", api_key="none")
    return client.completions.create(
        model=SMOL, prompt="The sea is", max_tokens=8, temperature=0, logprobs=3
    ).choices


def post(running, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(running.url + path, data=b"", timeout=120).close()


def test_two_servers_fill_one_store_at_once_and_share_it(tmp_path):
    env = {"CPU_BACKEND_CACHE_DIR": str(tmp_path), "VLLM_SERVER_DEV_MODE": "1"}
    env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    with ExitStack() as servers, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda _: servers.enter_context(server(SMOL, *FLAGS, env=env)), range(2)
        )
        expected = answer(first)
        assert answer(second) == expected
        assert "The store in" not in first.log() + second.log()
        assert Store(tmp_path, 0).verify() == {}
        weights, both = weight_memory([first.pid, second.pid], tmp_path)
        assert weights > 80e6 and 0.9 * weights < both < 1.3 * weights

        post(first, "/sleep?level=1")
        assert weight_memory([first.pid], tmp_path)[1] < 0.01 * weights
        assert answer(second) == expected
        post(first, "/wake_up")
        assert answer(first) == expected

        # A forked engine has the server's socket, so it must not outlive a killed server.
        engines = [
            each for each in psutil.Process(second.pid).children() if "Engine" in each.name()
        ]
        assert engines
        os.kill(second.pid, signal.SIGKILL)
        deadline = time.monotonic() + 60
        while any(map(alive, engines)):
            assert time.monotonic() < deadline
            time.sleep(0.2)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_tensor_parallel_rank_finds_its_own_shard(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3")
    _, cold = started(model, tmp_path, tensor_parallel_size=2)
    written = set((tmp_path / "store/entries").iterdir())
    _, warm = started(model, tmp_path, tensor_parallel_size=2)
    assert len(written) == 4, "each rank has its weights and its recorded steps"
    assert written == set((tmp_path / "store/entries").iterdir())
    assert warm == cold
    assert errors(warm, reference_logprobs(model, warm)).max() < 1e-3
