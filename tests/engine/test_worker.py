"""What a running engine does with calls that it cannot serve, and with the user's process."""

import pytest
import torch
from transformers import AutoTokenizer

from cpu_backend.errors import Refusal
from tests.engine.servers import run_script
from tests.engine.support import GPT2, SMOL, TINY_VOCAB, engine, generate, tiny_model

TORCH_BEFORE = (torch.Event, torch.cuda.Event, torch.cuda.Stream, torch.accelerator.synchronize)

FORKING_SCRIPT = f"""
import torch

torch.set_num_threads(2)
matrix = torch.randn(1024, 1024)
(matrix @ matrix).exp().sum()

from vllm import LLM, SamplingParams

matrix.sin().sum()
llm = LLM({SMOL!r}, max_model_len=256)
greedy = SamplingParams(temperature=0, max_tokens=4)
print("ANSWER:", llm.generate("The capital of France is", greedy)[0].outputs[0].text)
print("STILL THREADED:", torch.get_num_threads(), (matrix @ matrix).shape[0])
"""


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """A model whose tokenizer knows more tokens than it has embeddings for."""
    model = tiny_model(tmp_path_factory.mktemp("model"), "qwen3")
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(model)
    with engine(model) as running:
        yield running


def test_a_script_with_threads_and_no_main_guard_works(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(FORKING_SCRIPT)
    # With this variable empty, vLLM believes that Triton works.
    status, output = run_script(script, {"CUDA_VISIBLE_DEVICES": ""})
    assert status == 0, output
    assert "ANSWER:  Paris" in output
    assert "STILL THREADED: 2 1024" in output


def test_torch_is_left_as_it_was(llm):
    generate(llm, [[5, 6]])
    now = (torch.Event, torch.cuda.Event, torch.cuda.Stream, torch.accelerator.synchronize)
    assert now == TORCH_BEFORE


def test_the_model_runs_among_the_stand_ins(llm):
    from cpu_backend.plugin.inert import InertEvent

    seen = []
    runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
    execute = runner.execute_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            runner, "execute_model", lambda *args: seen.append(torch.cuda.Event()) or execute(*args)
        )
        generate(llm, [[5, 6]], 1)  # Later steps are replayed, and run no model code.
    assert isinstance(seen[0], InertEvent)


def test_a_token_without_an_embedding_fails_only_its_request(llm):
    with pytest.raises(Exception, match="out of vocabulary"):
        generate(llm, [[5, TINY_VOCAB + 100]])
    assert len(generate(llm, [[5, TINY_VOCAB - 1]], 2)[0].tokens) == 2


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("reset_weights", "packed"),
        ("compute_weight_checksums", "packed"),
        ("reload_weights", "sleep"),
    ],
)
def test_calls_for_gpus_are_refused(llm, method, message):
    with pytest.raises(Refusal, match=message):
        llm.collective_rpc(method)


def test_machine_limits_are_plausible(llm):
    (limits,) = llm.collective_rpc("machine_limits")
    assert 1e8 < limits["read_bandwidth"] < 1e13
    assert 1e8 < limits["peak_flops"] < 1e15
