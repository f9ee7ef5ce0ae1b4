"""Live servers and engines have their threads and memory where their plans say."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import openai
import psutil
import pytest
import torch
from vllm import EngineArgs

from cpu_backend.errors import Refusal
from cpu_backend.host import openmp
from cpu_backend.host.idlist import format_ids, parse_ids
from cpu_backend.kernels import team
from tests.engine.support import GPT2, SMOL, engine, generate, server, tiny_model, token_prompts
from tests.kernels.support import committed

SCRIPT = Path(__file__).parents[2] / "scripts" / "serve_numactl.sh"
CPUS = sorted(os.sched_getaffinity(0))
MIB = 2**20


def planned(*launcher):
    command = [*launcher, sys.executable, "-m", "cpu_backend.cli", "plan", "--json"]
    return json.loads(subprocess.check_output(command))["ranks"][0]


def engines(running):
    children = psutil.Process(running.pid).children(recursive=True)
    return [child for child in children if "EngineCor" in child.name()]


def masks(pid):
    """The allowed CPUs of each thread, from /proc."""
    texts = {int(t.name): (t / "status").read_text() for t in Path(f"/proc/{pid}/task").iterdir()}
    return {t: parse_ids(re.search(r"Cpus_allowed_list:\s*(\S+)", s)[1]) for t, s in texts.items()}


def complete(running):
    with openai.OpenAI(base_url=f"{running.url}/v1", api_key="none") as client:
        messages = [{"role": "user", "content": "one " * 200}]
        done = client.chat.completions.create(
            model=SMOL, messages=messages, max_tokens=16, extra_body={"ignore_eos": True}
        )
    assert done.usage.completion_tokens == 16


def working_threads(process, work):
    """The threads that do at least a tenth as much of `work` as the busiest."""
    before = {thread.id: thread.user_time for thread in process.threads()}
    work()
    spent = {t.id: t.user_time - before.get(t.id, 0) for t in process.threads()}
    return {thread for thread, seconds in spent.items() if seconds > max(spent.values()) / 10}


def check_placement(running, rank):
    """Each planned CPU has a thread of its own that does work, and no thread is anywhere else."""
    [process] = engines(running)
    worked = working_threads(process, lambda: complete(running))
    found = masks(process.pid)
    assert {(cpu,) for cpu in rank["cpus"]} <= {found[thread] for thread in worked}
    helpers = [mask for mask in found.values() if mask == tuple(rank["helper_cpus"])]
    assert len(helpers) >= len(found) - len(rank["cpus"])
    line = f"Rank 0: {len(rank['cpus'])} thread(s) pinned to CPUs {format_ids(rank['cpus'])},"
    assert running.log().count(line) == 1
    assert "Torch threads" not in running.log()
    maps = Path(f"/proc/{process.pid}/numa_maps")
    if maps.exists() and "forbids a memory policy" not in running.log():
        assert maps.read_text().split()[1] == f"bind:{format_ids(rank['memory_nodes'])}"


def test_a_plain_server_computes_on_every_planned_core(smol_server):
    check_placement(smol_server, planned())


def test_a_plain_server_is_small_and_sleeps_when_idle(smol_server):
    complete(smol_server)
    [process] = engines(smol_server)
    assert process.memory_info().rss < 2.5e9
    assert re.search(r"Memory: .* now, and up to \d", smol_server.log())

    root = psutil.Process(smol_server.pid)
    family = [root, *root.children(recursive=True)]
    time.sleep(1)
    before = sum(sum(member.cpu_times()[:2]) for member in family)
    time.sleep(4)
    assert sum(sum(member.cpu_times()[:2]) for member in family) - before < 0.05 * 4


def test_under_taskset_with_values_that_vllm_cannot_parse():
    taskset = ("taskset", "-c", str(CPUS[-1]))
    env = {"VLLM_CPU_KVCACHE_SPACE": "0.5", "VLLM_CPU_OMP_THREADS_BIND": "AUTO"}
    with server(SMOL, env=env, launcher=taskset) as running:
        assert planned(*taskset)["cpus"] == CPUS[-1:]
        check_placement(running, planned(*taskset))
        assert "KV cache: 512.0 MiB (set by VLLM_CPU_KVCACHE_SPACE)" in running.log()


@pytest.mark.skipif(shutil.which("numactl") is None, reason="numactl is not installed")
def test_through_the_numactl_script_with_an_empty_kv_space_and_intels_openmp():
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    without_vllm_serve = ("bash", "-c", 'exec "$0" "${@:3}"', str(SCRIPT))
    env = {"VLLM_CPU_KVCACHE_SPACE": "", "PATH": path}
    if intel := openmp.intel_runtime():
        env["LD_PRELOAD"] = str(intel)
    with server(SMOL, env=env, launcher=without_vllm_serve) as running:
        assert f"OpenMP {'libiomp5' if intel else 'libgomp'}" in running.log()
        assert ("KMP_BLOCKTIME=" in running.log()) == bool(intel)
        assert re.search(r" (numactl --physcpubind=|taskset -c )", running.log())
        check_placement(running, planned())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("placement"), "qwen3")


def cache_blocks(llm):
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


def test_an_engine_heals_its_threads_and_gives_them_back(tiny):
    rank = planned()
    with engine(tiny, skip_tokenizer_init=True, max_num_seqs=3) as llm:
        block_size = llm.llm_engine.vllm_config.cache_config.block_size
        assert cache_blocks(llm) == 3 * 512 // block_size + 1

        stop = threading.Event()
        late = threading.Thread(target=stop.wait, daemon=True)
        late.start()
        torch.set_num_threads(1)
        generate(llm, token_prompts([5]))
        assert torch.get_num_threads() == len(rank["cpus"])
        assert masks(os.getpid())[late.native_id] == tuple(rank["helper_cpus"])
        stop.set()

        square = torch.rand(2048, 2048)
        in_torch = working_threads(psutil.Process(), lambda: square @ square @ square)
        assert in_torch == set(team.thread_ids()), "torch and the kernels share one team"

        assert os.sched_getaffinity(0) == {rank["cpus"][0]}
        llm.collective_rpc(lambda worker: worker.resources.release())
        assert set(masks(os.getpid()).values()) == {tuple(CPUS)}


def test_the_users_binding_size_and_step_are_honoured(tiny):
    env = {"VLLM_CPU_OMP_THREADS_BIND": f" {CPUS[-1]}, "}
    options = {"kv_cache_memory_bytes": 12 * MIB, "max_num_batched_tokens": 77}
    with engine(tiny, env, skip_tokenizer_init=True, dtype="float32", **options) as llm:
        config = llm.llm_engine.vllm_config
        token_bytes = 2 * 2 * 2 * 24 * 4  # keys and values x layers x heads x size x float32
        assert cache_blocks(llm) * config.cache_config.block_size == 12 * MIB // token_bytes
        assert config.scheduler_config.max_num_batched_tokens == 77
        assert (os.sched_getaffinity(0), torch.get_num_threads()) == ({CPUS[-1]}, 1)


def test_the_cache_suffices_for_one_request_of_unlike_layers(tmp_path):
    kinds = ["sliding_attention"] * 3 + ["full_attention"] * 2
    model = tiny_model(tmp_path, "gemma3", num_hidden_layers=5, layer_types=kinds)
    with engine(model, skip_tokenizer_init=True, max_num_seqs=1) as llm:
        assert len(generate(llm, token_prompts([500]))[0].tokens) == 8


def test_on_several_nodes_the_team_claims_each_new_block_whole(tiny, monkeypatch):
    monkeypatch.setattr(team, "spans_nodes", lambda: True)
    with engine(tiny, skip_tokenizer_init=True, dtype="float32") as llm:
        generate(llm, token_prompts([2]))
        [caches] = llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)
        for cache in caches:  # vLLM keeps block 0 empty.
            assert committed(cache[1]).all() and not committed(cache[3:]).any()


@pytest.mark.full
@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_two_busy_servers_divide_the_cores_and_one_alone_takes_them_back():
    def pinned(running):
        return {mask for mask in masks(engines(running)[0].pid).values() if len(mask) == 1}

    env = {"CPU_BACKEND_SHARE_CORES": "1"}
    with server(SMOL, env=env) as first, server(SMOL, env=env) as second:
        options = {"model": SMOL, "prompt": "one", "stream": True, "max_tokens": 2000}
        options["extra_body"] = {"ignore_eos": True}
        with (
            first.client().completions.create(**options) as one,
            second.client().completions.create(**options) as other,
        ):
            assert len(list(islice(zip(one, other, strict=False), 20))) == 20
            assert pinned(first).isdisjoint(pinned(second))
        time.sleep(2)
        complete(first)
        assert pinned(first) == {(cpu,) for cpu in planned()["cpus"]}


def configure(model, **options):
    return EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()


def only_config(directory, tiny, **changes):
    """A model with no weights on disk, which shows that none were needed."""
    config = json.loads((Path(tiny) / "config.json").read_text()) | changes
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def test_the_default_step_shrinks_for_a_slow_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    slow = only_config(tmp_path, tiny, hidden_size=2048, intermediate_size=400_000)
    options = {"load_format": "dummy", "quantization": "cpu_int4"}
    assert configure(tiny).scheduler_config.max_num_batched_tokens >= 2048
    for seqs, expected in [(None, (64, 64)), (100, (100, 100))]:
        scheduler = configure(slow, max_num_seqs=seqs, **options).scheduler_config
        assert (scheduler.max_num_batched_tokens, scheduler.max_num_seqs) == expected


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"hidden_size": 2**16, "intermediate_size": 2**27}, {}, "not fit.*weights.*cpu_int4"),
        ({"max_position_embeddings": 2**38}, {}, "not fit.*--max-model-len"),
        ({}, {"gpu_memory_utilization": 1e-7}, "--gpu-memory-utilization 1e-07 allows"),
        ({}, {"kv_cache_memory_bytes": 2**50}, "--kv-cache-memory-bytes asks for"),
    ],
)
def test_what_cannot_fit_is_refused_before_loading(tiny, tmp_path, changes, options, message):
    with pytest.raises(Refusal, match=message):
        configure(only_config(tmp_path, tiny, **changes), **options)


@pytest.mark.full
@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("flag", ["--data-parallel-size", "--tensor-parallel-size"])
def test_two_ranks_get_different_cpus(flag):
    with server(GPT2, flag, "2", "--api-server-count", "1") as running:
        workers = re.findall(r"pid=(\d+)\).* Rank \d+: \d+ thread", running.log())
        first, second = ({cpu for mask in masks(pid).values() for cpu in mask} for pid in workers)
        assert first.isdisjoint(second)


@pytest.mark.full
def test_a_users_openmp_affinity_is_honoured_on_every_core():
    rank = planned()
    env = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "OMP_DYNAMIC": "true"}
    with server(SMOL, env=env) as running:
        complete(running)
        pinned = {mask for mask in masks(engines(running)[0].pid).values() if len(mask) == 1}
        assert len(pinned) == len(rank["cpus"])
