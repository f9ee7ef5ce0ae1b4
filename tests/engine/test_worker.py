"""What a running engine does with calls that it cannot serve, and with the user's process."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from cpu_backend.errors import Refusal
from cpu_backend.kernels import native, roofline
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


def test_the_model_runs_among_the_stubs(llm):
    from cpu_backend.plugin.compat.cuda_stubs import StubEvent

    seen = []
    runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
    execute = runner.execute_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            runner, "execute_model", lambda *args: seen.append(torch.cuda.Event()) or execute(*args)
        )
        generate(llm, [[5, 6]], 1)  # Later steps are replayed, and run no model code.
    assert isinstance(seen[0], StubEvent)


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


def test_machine_limits_count_the_work_that_was_timed(llm, monkeypatch):
    """With a clock on which every run takes half a second, each rate is twice the work done."""
    ticks = itertools.count(step=0.5)
    monkeypatch.setattr(roofline, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    work, launch = {}, native.launch
    peaks = {
        "multiply_float32": "peak_flops",
        "multiply_bfloat16": "peak_bfloat16_flops",
        "multiply_int8": "peak_int8_ops",
    }

    def launch_and_count(op):
        launch(op)
        if op.name.startswith("read"):  # Each result is the XOR of one row.
            out, data = (tensor.numpy() for tensor in op.tensors)
            assert (out[::97] == np.bitwise_xor.reduce(data[::97], 1)).all()
            work["read_bandwidth"] = data.nbytes
        elif op.name in peaks:  # Each result counts multiply-adds.
            work[peaks[op.name]] = 2 * sum(op.tensors[0].tolist())

    monkeypatch.setattr(native, "launch", launch_and_count)
    assert llm.collective_rpc("machine_limits") == [{name: 2 * n for name, n in work.items()}]
    assert work["read_bandwidth"] >= 1 << 30
