"""One small decoder of each family, against transformers."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
from vllm.plugins import load_general_plugins

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear, moe, ssm
from tests.engine.support import engine
from tests.models import small
from tests.sweep import cases, table
from tests.sweep.compare import Case
from tests.sweep.table import Outcome

full = pytest.mark.full

# The family's own op, and a change to its arguments that a weak test would not notice.
FAULTS = {
    "moe": (moe, "mix", lambda results, weights: (results, weights.flip(1))),
    "mla": (linear, "grouped_linear", lambda x, ids, *rest: (x, ids.clamp(max=2), *rest)),
    "ssm": (ssm, "recur", lambda q, k, v, decay, *rest: (q, k, v, decay**0.5, *rest)),
    "scan": (
        ssm,
        "selective_scan",
        lambda x, time, q, k, rates, *rest: (x, time, q, k, rates / 2, *rest),
    ),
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
        ("qwen3_moe", "moe"),
        ("deepseek_v3", "mla"),
        ("qwen3_next", "ssm"),
        ("falcon_h1", "ssm"),
        ("jamba", "scan"),
        pytest.param("mixtral", "moe", marks=full),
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
        pytest.param("jamba", "cpu_int8", 0.1, marks=full),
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


@pytest.mark.parametrize(
    "name",
    [
        "ApertusForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4ForConditionalGeneration:experts",
        "Gemma3nForCausalLM",
        "LagunaForCausalLM",
        "Llama4ForCausalLM",
        "LongcatFlashForCausalLM",
        "NemotronHForCausalLM",
        "OlmoHybridForCausalLM",
        "Qwen3_5ForConditionalGeneration",
    ],
)
def test_current_families_match_and_are_replayed_with_one_request_at_a_time(tmp_path, name):
    case = Case(name, tmp_path)
    with engine(case.folder, **case.options() | {"max_num_seqs": 1}) as llm:
        assert small.native_share(llm) > 0.7
        assert max(case.errors(llm)) < small.TOLERANCE


def test_a_heads_bias_is_added(tmp_path):
    case = Case("PhiMoEForCausalLM", tmp_path)
    with engine(case.folder, **case.options()) as llm:
        assert max(case.errors(llm)) < small.TOLERANCE


def test_a_missing_bias_is_refused(tmp_path):
    model = small.small_model(tmp_path, "qwen3")
    options = small.OPTIONS | {"hf_overrides": {"attention_bias": True}}
    with pytest.raises(Refusal, match=r"lacks all or part of .*\.bias"), engine(model, **options):
        pass


def test_transformers_definition_serves_where_vllms_cannot_be_built(tmp_path):
    case = Case("Molmo2ForConditionalGeneration", tmp_path)
    with engine(case.folder, **case.options()) as llm:
        assert llm.llm_engine.model_config.using_transformers_backend()
        assert max(case.errors(llm)) < small.TOLERANCE
    with (
        pytest.raises(Refusal, match=r"needs the key vit_config.*Remove --model-impl"),
        engine(case.folder, **case.options(), model_impl="vllm"),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "part"),
    [("ZayaForCausalLM", "convolutions"), ("MiniMaxM3SparseForConditionalGeneration", "experts")],
)
def test_what_transformers_definition_would_get_wrong_is_refused(tmp_path, name, part):
    case = Case(name, tmp_path)
    with (
        pytest.raises(Refusal, match=f"would be wrong in its {part}"),
        engine(case.folder, **case.options(), model_impl="transformers"),
    ):
        pass


def test_the_sweep_fails_on_any_change_for_the_worse():
    good = Outcome("matches", "1e-05", "text and image", "100%")
    worse = [{"verdict": "WRONG"}, {"verdict": "refused"}, {"native": "eager"}, {"inputs": "text"}]
    assert all(table.is_worse(good._replace(**change), good) for change in worse)
    assert not table.is_worse(good, Outcome("refused"))
    assert table.is_worse(Outcome("CRASHES"), None)


def test_the_expected_results_cover_every_architecture_and_meet_the_targets():
    load_general_plugins()
    expected = table.read()
    assert sorted(expected) == cases.names()
    swept = [each for each in expected.values() if each.verdict != "not built"]
    matches = [each for each in swept if each.verdict == "matches"]
    assert {each.verdict for each in swept} == {"matches", "refused"}
    assert len(swept) >= 120 and len(matches) >= 0.9 * len(swept)
    assert sum(each.native == "eager" for each in matches) <= 0.05 * len(matches)


@full
def test_the_whole_sweep(pytestconfig):
    command = [sys.executable, "-m", "tests.sweep"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr


def test_ministral_scales_its_queries_past_the_original_length(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "llama_4_scaling_beta": 0.1}
    rope |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    model = small.small_model(tmp_path, "ministral3", rope_parameters=rope)
    with engine(model, **small.OPTIONS) as llm:
        assert small.errors_of(llm, model).max() < small.TOLERANCE
        assert small.native_share(llm) == 1
