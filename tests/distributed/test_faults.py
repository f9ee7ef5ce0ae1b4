"""Ranks that die, stall, raise or lack shared memory."""

import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest

from cpu_backend.plugin.distributed import ubatch
from tests.distributed.support import (
    assert_all_end,
    assert_no_file_stays,
    endless_stream,
    shared_files,
)
from tests.engine.servers import process, server
from tests.engine.support import engine, generate
from tests.models import small

full = pytest.mark.full
TWO = {**small.OPTIONS, "tensor_parallel_size": 2}


def test_idle_ranks_rest_and_a_killed_one_stops_the_server(worded_model):
    files = shared_files()
    with server(worded_model, "--tensor-parallel-size=2") as running, running.client() as client:
        head = psutil.Process(running.pid)
        processes = [head, *head.children(recursive=True)]

        def cpu_seconds():
            return sum(sum(each.cpu_times()[:2]) for each in processes)

        client.completions.create(model=worded_model, prompt=[5])
        before = cpu_seconds()
        time.sleep(3)
        assert cpu_seconds() - before < 0.3

        stream = endless_stream(client, worded_model)
        next(each for each in processes if "Worker_TP1" in " ".join(each.cmdline())).kill()
        deadline = time.monotonic() + 30
        with pytest.raises(openai.APIError):
            list(stream)
        assert_all_end(processes, deadline)
        assert running.process.wait() != 0
    assert_no_file_stays(files)


def stall_once(worker, seconds):
    step = worker.model_runner.execute_model

    def stalled(*arguments):
        del worker.model_runner.execute_model
        time.sleep(seconds * worker.rank)
        return step(*arguments)

    worker.model_runner.execute_model = stalled


@full
def test_a_step_of_a_minute_survives_and_the_other_rank_sleeps(model):
    with engine(model, **TWO) as llm:
        expected = generate(llm, [[5, 6]])
        llm.collective_rpc(stall_once, args=(61,))
        before, began = llm.collective_rpc(lambda _: time.process_time())[0], time.monotonic()
        assert generate(llm, [[5, 6]]) == expected
        assert time.monotonic() - began > 60
        assert llm.collective_rpc(lambda _: time.process_time())[0] - before < 3


def fail_the_second_half(worker):
    def fail(tokens):
        raise ArithmeticError("in the second half")

    if worker.rank == 1:
        worker.model_runner.graph.run_half[1] = fail


def fail_in_sampling(worker):
    def fail(grammar):
        raise ArithmeticError("in sampling")

    if worker.rank == 1:
        worker.model_runner.sample_tokens = fail


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (fail_the_second_half, "the second half"),
        pytest.param(fail_in_sampling, "sampling", marks=full),
    ],
)
def test_an_exception_in_one_rank_fails_the_step_and_tells_the_executor(model, capfd, fault, where):
    with engine(model, **TWO, enable_dbo=True, dbo_prefill_token_threshold=8) as llm:
        told = []
        executor = llm.llm_engine.engine_core.engine_core.model_executor
        executor.register_failure_callback(lambda: told.append(True))
        llm.collective_rpc(fault)
        deadline = time.monotonic() + 30
        with pytest.raises(RuntimeError):
            generate(llm, small.PROMPTS)
        while not told:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert f"ArithmeticError: in {where}" in "".join(capfd.readouterr())


def test_micro_batches_take_turns_and_an_exception_ends_both():
    events = []

    def step(name, fails=False):
        try:
            for turn in range(2):
                events.append(ubatch.run(lambda turn=turn: f"{name}{turn}"))
                if fails:
                    raise ArithmeticError(name)
            return name
        finally:
            events.append(f"{name} ends")

    turns = ubatch.UBatchScheduler()
    assert turns.interleave([lambda: step("a"), lambda: step("b")]) == ["a", "b"]
    assert events == ["a0", "b0", "a1", "a ends", "b1", "b ends"]
    events.clear()
    with pytest.raises(ArithmeticError, match="b"):
        turns.interleave([lambda: step("a"), lambda: step("b", fails=True)])
    assert events == ["a0", "b0", "b ends", "a ends"]
    turns.close()


def with_shared_memory(options):
    """A launcher whose command has a /dev/shm of its own."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made")
    mount = f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "sh"]


@full
@pytest.mark.parametrize(("ranks", "options"), [(1, "ro"), (2, "size=64m")])
def test_a_container_with_little_or_no_shared_memory_serves(worded_model, ranks, options):
    launcher = with_shared_memory(options)
    with (
        server(worded_model, f"--tensor-parallel-size={ranks}", launcher=launcher) as running,
        running.client() as client,
    ):
        extra = {"ignore_eos": True}
        answer = client.completions.create(model=worded_model, prompt=[5], extra_body=extra)
    assert answer.usage.completion_tokens == 16


@full
def test_too_little_shared_memory_is_refused_with_the_size(worded_model):
    vllm = Path(sys.executable).with_name("vllm")
    command = [vllm, "serve", worded_model, "--host=127.0.0.1", "--port=0", "-tp=2"]
    with process([*with_shared_memory("size=1m"), *command]) as (running, log):
        assert running.wait(600) != 0
        assert "MiB of /dev/shm for their message queues, but 1" in log.read_text()
