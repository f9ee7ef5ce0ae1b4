"""The opt-in torch.compile route."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
import torch

from cpu_backend.errors import Refusal
from tests.engine.servers import run_script
from tests.engine.support import tiny_model
from tests.kernels.support import variant as variant
from tests.plugin.test_refusals import configure

INDUCTOR = {"backend": "inductor"}
TUNED = INDUCTOR | {"inductor_compile_config": {"max_autotune": True}}

SCRIPT = """
import json, sys
from pathlib import Path

sys.path.insert(0, {checkout!r})
import torch
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph

from tests.engine.support import engine, errors, generate, reference_logprobs, token_prompts

runs, call = [], CompiledFxGraph.__call__
CompiledFxGraph.__call__ = lambda *args: runs.append(1) or call(*args)
lowered, codegen = [], GraphLowering.codegen
GraphLowering.codegen = lambda *args: lowered.append(1) or codegen(*args)
log, report = Path({log!r}), []
for model, config in {cases!r}:
    log.write_text("")
    lowered.clear()
    with engine(model, skip_tokenizer_init=True, compilation_config=config) as llm:
        built, steps = log.read_text(), len(runs)
        answers = generate(llm, token_prompts([3, 70, 1]), 3) + generate(llm, token_prompts([1]), 3)
        report.append({{
            "compiler runs": built.count(".cpp"),
            "graphs compiled": len(lowered),
            "compiled later": log.read_text() != built,
            "compiled steps": len(runs) - steps,
            "freezing": torch._inductor.config.freezing,
        }})
    report[-1]["error"] = errors(answers, reference_logprobs(model, answers)).max().item()
print("REPORT", json.dumps(report))
"""


def test_the_cache_key_names_our_version_and_the_variant(tmp_path, variant):
    config = configure(tmp_path, compilation_config=dict(INDUCTOR))
    assert config.compilation_config.mode.name == "VLLM_COMPILE"
    assert f"{importlib.metadata.version('cpu-backend')}-{variant}" in str(config.compile_factors())


def test_only_this_route_needs_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    configure(tmp_path)
    with pytest.raises(Refusal, match=r"no-such-compiler was not found.*remove --compilation"):
        configure(tmp_path, compilation_config=dict(INDUCTOR))


@pytest.mark.parametrize("options", [INDUCTOR, TUNED], ids=["plain", "max_autotune"])
def test_weights_are_frozen_only_while_tuning(tmp_path, options, monkeypatch):
    from cpu_backend.plugin.runner import inductor

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))  # So that it is restored.
    config = configure(tmp_path, compilation_config=dict(options))
    with pytest.raises(KeyError), inductor.compiling(config, torch.nn.Module()):
        assert torch._inductor.config.freezing == (options is TUNED)
        raise KeyError
    assert not torch._inductor.config.freezing


@pytest.mark.full
def test_it_compiles_before_serving_and_only_once(tmp_path):
    log, compiler, script = tmp_path / "log", tmp_path / "g++", tmp_path / "start.py"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> {log}\nexec {shutil.which("g++")} "$@"\n')
    compiler.chmod(0o700)
    # Mistral rotates slices of one product. Gemma runs on vLLM's Transformers backend.
    names = ("qwen3", "mistral", "gemma")
    qwen3, mistral, gemma = (tiny_model(tmp_path / name, name) for name in names)
    cases = [(mistral, INDUCTOR), (gemma, INDUCTOR), (qwen3, TUNED)]
    checkout = str(Path(__file__).parents[2])
    script.write_text(SCRIPT.format(checkout=checkout, log=str(log), cases=cases))
    env = {"CXX": str(compiler), "VLLM_CACHE_ROOT": str(tmp_path / "vllm")}

    for first in (True, False):
        status, output = run_script(script, env)
        assert status == 0, output
        for case in json.loads(output.split("REPORT")[1].splitlines()[0]):
            assert case["error"] < 1e-3 and case["compiled steps"] == 6, case
            assert not case["compiled later"] and not case["freezing"], case
            assert bool(case["graphs compiled"]) == first, case
            assert first or not case["compiler runs"], case
