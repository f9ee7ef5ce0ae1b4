"""SIGTERM and Ctrl-C, at each stage of a server's life."""

import os
import re
import signal
import tempfile
import time
from pathlib import Path

import openai
import psutil
import pytest

from tests.distributed.support import (
    assert_all_end,
    assert_no_file_stays,
    endless_stream,
    shared_files,
)
from tests.engine.servers import COMMANDS, process, server
from tests.engine.support import SMOL

KEPT = {"artifacts", "digests", "entries"}
STAGES = {
    "configuring": "Resolved architecture",
    "loading": "Loading safetensors",
    "storing": "Loading weights took",
    "recording": "KV cache size",
    "serving": "Application startup complete",
}


@pytest.mark.parametrize(
    ("stage", "number", "ranks"),
    [
        ("loading", signal.SIGTERM, 1),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("configuring", signal.SIGINT, 1),
                ("storing", signal.SIGINT, 1),
                ("recording", signal.SIGTERM, 1),
                ("serving", signal.SIGINT, 1),
                ("loading", signal.SIGINT, 2),
                ("recording", signal.SIGTERM, 2),
                ("serving", signal.SIGTERM, 2),
            ]
        ),
    ],
)
def test_nothing_is_left_behind(tmp_path, stage, number, ranks):
    if ranks > len(os.sched_getaffinity(0)):
        pytest.skip("two ranks need two CPUs")
    shared = shared_files()
    # A shell's background job, as the tests may be, inherits an ignored SIGINT.
    command = ["env", "--default-signal", COMMANDS / "vllm", "serve", SMOL]
    command += ["--host=127.0.0.1", "--port=0", "--max-model-len=512"]
    command += [f"--pipeline-parallel-size={ranks}"]
    with tempfile.TemporaryDirectory() as scratch:  # A socket's path must be short.
        env = {"TMPDIR": scratch, "CPU_BACKEND_CACHE_DIR": str(tmp_path)}
        with process(command, env) as (child, log):
            deadline = time.monotonic() + 600
            while STAGES[stage] not in log.read_text(errors="replace"):
                assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            head = psutil.Process(child.pid)
            processes = [head, *head.children(recursive=True)]
            # A terminal tells the whole group; a supervisor only the first process.
            (os.killpg if number == signal.SIGINT else os.kill)(child.pid, number)
            assert_all_end(processes, time.monotonic() + 60)
            # vLLM kills an engine that is still starting after 5 s, which may be in mid-write.
            if "force killing" in log.read_text(errors="replace"):
                with process([COMMANDS / "cpu-backend", "cache", "prune"], env) as (pruning, _):
                    assert pruning.wait(60) == 0
        # All servers of one model share vLLM's empty download lock, so it must stay.
        left = [path for path in Path(scratch).rglob("*") if path.suffix != ".lock"]
        assert [path for path in left if path.name.startswith("vllm") or not path.is_dir()] == []
    assert_no_file_stays(shared)
    assert {path.parent.name for path in tmp_path.glob("store/*/*")} <= KEPT


def _engine_of(running):
    children = psutil.Process(running.pid).children()
    (engine,) = [child for child in children if "EngineCore" in child.name()]
    return engine


@pytest.mark.full
def test_a_stop_in_the_middle_of_a_step_fails_the_open_requests():
    with server(SMOL, "--max-model-len=512") as running, running.client() as client:
        head, engine = psutil.Process(running.pid), _engine_of(running)
        stream = endless_stream(client, SMOL)
        engine.suspend()  # As deaf to the signal as one inside a long step.
        head.terminate()
        deadline = time.monotonic() + 30
        with pytest.raises(openai.APIError) as raised:
            list(stream)
        assert not isinstance(raised.value, openai.APIConnectionError), "the server gave no answer"
        assert_all_end([head, engine], deadline)
        assert running.process.wait() == 0


def _takes_sigterm(thread):
    blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{thread}/status").read_text())[1]
    return not int(blocked, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.full
def test_an_idle_engine_heeds_a_signal_that_does_not_interrupt_its_wait():
    with server(SMOL, "--max-model-len=512") as running:
        engine = _engine_of(running)
        other = next(t.id for t in engine.threads() if t.id != engine.pid and _takes_sigterm(t.id))
        os.kill(other, signal.SIGTERM)  # Linux offers it to that thread first.
        assert_all_end([engine], time.monotonic() + 30)
        first = re.search(r"EngineCore: trigger received|API server: shutdown", running.log())
        assert first[0].startswith("EngineCore")
