"""What an executor asks of its workers, on two ranks and under an executor class of the user's."""

import gzip
import time
from concurrent.futures import Future

import pytest
import zmq
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from tests.engine.support import engine, generate
from tests.models import small
from tests.store.faults import flip

TWO = {**small.OPTIONS, "tensor_parallel_size": 2}


class OwnExecutor(MultiprocExecutor):
    pass


def rank_after(worker, seconds):
    time.sleep(seconds)
    return worker.rank


def damage_last_rank(worker):
    if worker.rank == 1:
        flip(next(iter(worker.weights.matrices.files.values()))._path)


def count_polls_that_run_out(worker):
    if not hasattr(worker, "empty_polls"):
        worker.empty_polls, poll = [], zmq.Poller.poll

        def watched(poller, timeout=None):
            events = poll(poller, timeout)
            if timeout and not events:  # Now and then, a reader also looks without waiting.
                worker.empty_polls.append(timeout)
            return events

        zmq.Poller.poll = watched
    return len(worker.empty_polls)


class TestTwoRanks:
    @pytest.fixture(scope="class")
    def traces(self, tmp_path_factory):
        return tmp_path_factory.mktemp("traces")

    @pytest.fixture(scope="class")
    def llm(self, model, traces):
        options = {
            "distributed_executor_backend": f"{__name__}.OwnExecutor",
            "profiler_config": {"profiler": "torch", "torch_profiler_dir": str(traces)},
            "enable_sleep_mode": True,
        }
        with engine(model, **TWO, **options) as running:
            yield running

    @pytest.fixture
    def executor(self, llm):
        return llm.llm_engine.engine_core.engine_core.model_executor

    def test_calls_by_name_and_by_callable(self, executor):
        assert type(executor) is OwnExecutor
        assert executor.collective_rpc("native_share") == [1, 1]
        pending = executor.collective_rpc(rank_after, args=(0.2,), non_block=True)
        assert isinstance(pending, Future)
        assert pending.result() == executor.collective_rpc(rank_after, 30, (0,)) == [0, 1]

    def test_no_wake_up_is_lost(self, executor):
        """A reader that misses one goes on only when its poll runs out."""
        assert executor.collective_rpc(count_polls_that_run_out) == [0, 0]
        for _ in range(500):
            executor.check_health()
        assert executor.collective_rpc(count_polls_that_run_out) == [0, 0]

    def test_housekeeping_leaves_the_answer_alone(self, llm, executor, model):
        assert executor.supported_tasks == ("generate",)
        executor.check_health()
        executor.execute_dummy_batch()
        executor.reset_mm_cache()
        executor.reset_encoder_cache()
        assert llm.reset_prefix_cache()
        with pytest.raises(NotImplementedError):
            executor.reinitialize_distributed(None)
        assert small.errors_of(llm, model).max() < small.TOLERANCE

    def test_a_trace_shows_our_kernels(self, llm, traces):
        llm.start_profile()
        generate(llm, [[5, 6]], 2)
        llm.stop_profile()
        found = [gzip.decompress(path.read_bytes()) for path in traces.glob("*rank*.json.gz")]
        assert len(found) == 2
        for trace in found:
            assert b"cpu_backend::matmul" in trace and b"cpu_backend::reduce_ranks" in trace

    def test_all_ranks_sleep_and_wake(self, llm, model):
        llm.sleep(1)
        assert llm.llm_engine.is_sleeping()
        llm.wake_up()
        assert small.errors_of(llm, model).max() < small.TOLERANCE

    def test_shards_are_saved(self, executor, tmp_path):
        executor.save_sharded_state(str(tmp_path))
        assert len(list(tmp_path.iterdir())) == 2


def test_all_ranks_reload_if_the_weights_of_one_are_damaged_and_a_call_times_out(model, tmp_path):
    """Both leave traces in the engine or its store, so they get their own."""
    with engine(model, {"CPU_BACKEND_CACHE_DIR": str(tmp_path)}, **TWO) as llm:
        llm.sleep(1)
        llm.collective_rpc(damage_last_rank)
        llm.wake_up()
        assert small.errors_of(llm, model).max() < small.TOLERANCE
        with pytest.raises(TimeoutError):
            llm.collective_rpc(rank_after, 0.1, (1,))
        assert llm.collective_rpc("native_share") == [1, 1]
