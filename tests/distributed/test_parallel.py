"""Each kind of parallelism on one host, against transformers in float32."""

import json
import sys
from pathlib import Path

import pytest
import torch

from cpu_backend.errors import Refusal
from tests.engine.servers import process, server
from tests.engine.support import Generation, engine, errors, generate, reference_logprobs
from tests.models import small

full = pytest.mark.full
SPLIT_EARLY = {"dbo_prefill_token_threshold": 8, "dbo_decode_token_threshold": 3}


@pytest.fixture(scope="module")
def limit(model):
    """As close as one rank comes, give or take the order of sums."""
    with engine(model, **small.OPTIONS) as llm:
        worst = float(small.errors_of(llm, model).max())
    assert worst < small.TOLERANCE
    return 3 * worst


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        pytest.param({"distributed_executor_backend": "mp"}, marks=full),
    ],
    ids=str,
)
def test_ranks_replay_and_match(model, limit, options):
    with engine(model, **small.OPTIONS, **options) as llm:
        assert small.native_share(llm) == 1
        assert small.errors_of(llm, model).max() < limit


@full
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_other_families_on_two_ranks(tmp_path, model_type):
    model = small.small_model(tmp_path, model_type)
    with engine(model, **small.OPTIONS, tensor_parallel_size=2) as llm:
        assert small.errors_of(llm, model).max() < small.TOLERANCE


def steps_split(worker):
    return worker.model_runner.graph.steps_split


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=full)])
def test_overlap_matches_and_leaves_small_batches_whole(model, limit, eager):
    options = {"tensor_parallel_size": 2, "enable_dbo": True, "enforce_eager": eager}
    with engine(model, **small.OPTIONS, **options, **SPLIT_EARLY) as llm:
        generate(llm, [[5, 6, 7]])
        assert llm.collective_rpc(steps_split) == [0, 0]
        assert small.errors_of(llm, model).max() < limit
        assert min(llm.collective_rpc(steps_split)) > 6


@full
def test_eager_overlap_with_experts(tmp_path):
    model = small.small_model(tmp_path, "qwen3_moe")
    options = {"tensor_parallel_size": 2, "enable_dbo": True, "enforce_eager": True}
    with engine(model, **small.OPTIONS, **options, **SPLIT_EARLY) as llm:
        assert small.errors_of(llm, model).max() < small.TOLERANCE


def served_generation(client, model, prompt, **options):
    extra = {"ignore_eos": True, "return_token_ids": True}
    (choice,) = client.completions.create(
        model=model, prompt=prompt, temperature=0, logprobs=0, extra_body=extra, **options
    ).choices
    return Generation(prompt, choice.token_ids, choice.logprobs.token_logprobs)


@full
def test_data_parallel_replicas_match_on_cores_of_their_own(worded_model):
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--dtype=float32"]
    with server(worded_model, *flags) as running, running.client() as client:
        generations = [
            served_generation(client, worded_model, p, extra_headers={"X-data-parallel-rank": rank})
            for rank in "01"
            for p in small.PROMPTS
        ]
        log = running.log()
    cores = {line.split("pinned to")[1] for line in log.splitlines() if "pinned to" in line}
    assert len(cores) == 2, log
    assert errors(generations, reference_logprobs(worded_model, generations)).max() < 2e-4


LAUNCHED = """
import json, os, sys
from pathlib import Path
from vllm import LLM
from tests.engine.support import generate, token_prompts

llm = LLM(sys.argv[1], dtype="float32", skip_tokenizer_init=True, tensor_parallel_size=2,
          distributed_executor_backend="external_launcher")
answers = [vars(each) for each in generate(llm, token_prompts([1, 31, 150]))]
Path(sys.argv[2], os.environ["RANK"]).write_text(json.dumps(answers))
"""


@full
def test_torchrun_gives_every_rank_the_same_right_answer(model, limit, tmp_path, pytestconfig):
    (script := tmp_path / "launched.py").write_text(LAUNCHED)
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node=2"]
    command = [*torchrun, "--standalone", "--local-addr=127.0.0.1", script, model, tmp_path]
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONPATH": str(pytestconfig.rootpath)}
    with process(command, env) as (running, log):
        assert running.wait(600) == 0, log.read_text()
    first, second = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    generations = [Generation(**each) for each in first]
    assert first == second
    assert errors(generations, reference_logprobs(model, generations)).max() < limit


def exchange_everything(worker):
    from vllm.distributed import get_tp_group

    group, results = get_tp_group(), []
    x = torch.arange(8.0).view(2, 4) + 10 * worker.rank
    for each in (x, x.long()):  # Integers go by gloo.
        results += [group.all_reduce(each), group.all_gather(each), group.reduce_scatter(each)]
    if worker.rank == 0:
        group.send(x)
    results.append(group.recv(x.shape, x.dtype) if worker.rank else x)
    return [each.tolist() for each in results]


def test_the_communicator_through_vllm(model):
    x = torch.arange(8.0).view(2, 4)
    with engine(model, **small.OPTIONS, tensor_parallel_size=2, enforce_eager=True) as llm:
        for rank, results in enumerate(llm.collective_rpc(exchange_everything)):
            wanted = [2 * x + 10, torch.cat((x, x + 10), 1), (2 * x + 10).chunk(2, 1)[rank]]
            assert results == [each.tolist() for each in (*wanted, *wanted, x)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "message"),
    [
        (3, 1, 2, r"heads \(3\) must be divisible"),
        (6, 3, 2, "2 ranks cannot share this model's 3 KV heads"),
        (4096, 1, 4096, "4096 ranks"),
    ],
)
def test_ranks_that_do_not_fit_are_refused(tmp_path, heads, kv_heads, ranks, message):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = small.small_config("qwen3", architectures=["Qwen3ForCausalLM"], **sizes)
    config.save_pretrained(tmp_path)
    options = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"}
    with (
        pytest.raises((Refusal, ValueError), match=message),
        engine(str(tmp_path), **small.OPTIONS, **options),
    ):
        pass
