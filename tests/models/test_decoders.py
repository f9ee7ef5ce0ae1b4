"""One small decoder of each family, against transformers."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.kernels import experts, linear, recurrent
from tests.engine.support import engine
from tests.models import small

full = pytest.mark.full

# The family's own op, and a change to its arguments that a weak test would not notice.
FAULTS = {
    "experts": (experts, "mix", lambda results, weights: (results, weights.flip(1))),
    "latent": (linear, "grouped_linear", lambda x, ids, *rest: (x, ids.clamp(max=2), *rest)),
    "state": (recurrent, "recur", lambda q, k, v, decay, *rest: (q, k, v, decay**0.5, *rest)),
}


@contextmanager
def broken(module, name, change):
    op = getattr(module, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda *arguments: op(*change(*arguments)))
        yield


@pytest.mark.parametrize(
    ("model_type", "fault"),
    [
        ("qwen3_moe", "experts"),
        ("deepseek_v3", "latent"),
        ("qwen3_next", "state"),
        ("falcon_h1", "state"),
        pytest.param("mixtral", "experts", marks=full),
    ],
)
def test_it_matches_replayed_and_eagerly_and_not_with_a_broken_op(tmp_path, model_type, fault):
    model = small.small_model(tmp_path, model_type)
    with engine(model, **small.OPTIONS) as llm:
        assert small.native_share(llm) > 0.9
        assert small.errors_of(llm, model).max() < small.TOLERANCE
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        llm.reset_prefix_cache()
        assert small.errors_of(llm, model).max() < small.TOLERANCE
        llm.reset_prefix_cache()
        with broken(*FAULTS[fault]):
            assert small.errors_of(llm, model).max() > 10 * small.TOLERANCE


def test_sliding_and_global_layers_match_and_not_with_another_window(tmp_path):
    model = small.small_model(tmp_path / "a", "gemma3_text")
    other = small.small_model(tmp_path / "b", "gemma3_text", sliding_window=41)
    with engine(model, **small.OPTIONS) as llm:
        assert small.errors_of(llm, model).max() < small.TOLERANCE
        assert small.errors_of(llm, other).max() > 10 * small.TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "quantization", "limit"),
    [
        ("deepseek_v3", "cpu_int8", 0.1),
        pytest.param("qwen3_moe", "cpu_int4", 0.8, marks=full),
        pytest.param("qwen3_next", "cpu_int8", 0.1, marks=full),
        pytest.param("falcon_h1", "cpu_int4", 0.8, marks=full),
    ],
)
def test_quantized_models_stay_close_and_start_again_from_the_store(
    tmp_path, model_type, quantization, limit
):
    """Random weights are the worst case for quantizing. Unrelated logits would be 5 or more off."""
    model, runs = small.small_model(tmp_path, model_type), []
    for _ in range(2):
        with engine(model, quantization=quantization, **small.OPTIONS) as llm:
            assert small.native_share(llm) > 0.9
            runs.append(small.errors_of(llm, model))
    assert 0 < runs[0].median() < limit
    assert runs[0].equal(runs[1])


def test_sparse_attention_is_refused_by_name(tmp_path):
    model = small.small_model(tmp_path, "deepseek_v32")
    with pytest.raises(Refusal, match="sparse attention"), engine(model, **small.OPTIONS):
        pass


@full
def test_the_whole_sweep(pytestconfig):
    command = [sys.executable, "-m", "tests.models.sweep"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
