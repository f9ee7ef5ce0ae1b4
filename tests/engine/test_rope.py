"""Overrides of the rotary embedding, and the types whose table depends on a request's length."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig
from vllm.engine.arg_utils import EngineArgs

from cpu_backend.errors import Refusal
from tests.engine.support import (
    engine,
    errors,
    generate,
    inspecting_models_here,
    reference_logprobs,
    tiny_model,
    token_prompts,
)

full = pytest.mark.full
BASE = {"rope_type": "default", "rope_theta": 3e3}  # No family has this base by default.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
AXES = BASE | {"mrope_section": [16, 24, 24]}
DYNAMIC = BASE | {"rope_type": "dynamic", "factor": 8.0}
LONG = BASE | {"rope_type": "longrope", "original_max_position_embeddings": 64}
LONG |= {"short_factor": [1.0] * 12, "long_factor": [4.0] * 12}


def overridden(folder, family, architecture, overrides, **stored):
    """The rope parameters that vLLM builds the model with."""
    AutoConfig.for_model(family, architectures=[architecture], **stored).save_pretrained(folder)
    args = EngineArgs(str(folder), skip_tokenizer_init=True, hf_overrides=overrides)
    with inspecting_models_here():
        return args.create_model_config().hf_text_config.rope_parameters


def scale_by_function(config):
    config.rope_parameters = dict(YARN)
    return config


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        (BASE, {"rope_parameters": YARN}, BASE | YARN),
        (BASE, {"rope_scaling": YARN}, BASE | YARN),
        (BASE, {"rope_scaling": {"type": "linear", "factor": 2.0}}, BASE | LINEAR),
        (BASE, scale_by_function, BASE | YARN),
        (BASE, {"rope_parameters": YARN | {"rope_theta": 5.0}}, YARN | {"rope_theta": 5.0}),
        (BASE, {"rope_theta": 5.0}, BASE | {"rope_theta": 5.0}),
        (BASE, {"rope_theta": 5.0, "rope_scaling": YARN}, YARN | {"rope_theta": 5.0}),
        (BASE | YARN, {"rope_scaling": None}, BASE),
        (BASE | YARN, {"rope_parameters": LINEAR}, BASE | LINEAR),
        (BASE | YARN, {"rope_parameters": {"factor": 2.0}}, BASE | YARN | {"factor": 2.0}),
        (
            BASE | {"partial_rotary_factor": 0.5},
            {"rope_parameters": YARN},
            BASE | YARN | {"partial_rotary_factor": 0.5},
        ),
    ],
)
def test_an_override_changes_only_what_it_names(tmp_path, stored, overrides, expected):
    found = overridden(tmp_path, "qwen3", "Qwen3ForCausalLM", overrides, rope_parameters=stored)
    found.pop("type", None)
    assert found == expected


@pytest.mark.parametrize(
    ("overrides", "change"),
    [
        ({"rope_parameters": YARN}, YARN),
        ({"text_config": {"rope_parameters": YARN}}, YARN),
        ({"text_config": {"rope_scaling": {"type": "linear", "factor": 2.0}}}, LINEAR),
        ({"text_config": {"rope_theta": 5.0}}, {"rope_theta": 5.0}),
        ({"rope_theta": 5.0}, {"rope_theta": 5.0}),
    ],
)
def test_an_override_reaches_the_text_config(tmp_path, overrides, change):
    model = ("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration")
    found = overridden(tmp_path, *model, overrides, text_config={"rope_parameters": dict(AXES)})
    found.pop("type", None)
    assert found == AXES | change


def test_each_layer_type_keeps_its_own(tmp_path):
    stored = {"full_attention": BASE, "sliding_attention": BASE | {"rope_theta": 50.0}}
    model = (tmp_path, "gemma3_text", "Gemma3ForCausalLM")
    overrides = {"rope_parameters": {"full_attention": LINEAR}}
    found = overridden(*model, overrides, rope_parameters=stored)
    assert found == stored | {"full_attention": BASE | LINEAR}
    for vague in ({"rope_scaling": LINEAR}, {"rope_theta": 5.0}):
        with pytest.raises(Refusal, match=r"not clear which.*full_attention"):
            overridden(*model, vague, rope_parameters=stored)


def test_an_incomplete_override_is_refused(tmp_path):
    with pytest.raises(Refusal, match=r"malformed.*factor"):
        overridden(tmp_path, "qwen3", "Qwen3ForCausalLM", {"rope_scaling": {"rope_type": "yarn"}})


def test_scaling_that_was_added_to_a_newer_config_file_is_refused(tmp_path):
    file = Path(tiny_model(tmp_path, "qwen3", rope_parameters=dict(BASE)), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_scaling": YARN}))
    with pytest.raises(Refusal, match="would discard rope_theta"), inspecting_models_here():
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_model_config()


@pytest.mark.parametrize("family", ["qwen3", pytest.param("llama", marks=full)])
def test_yarn_by_override_matches_yarn_in_the_checkpoint(tmp_path, family):
    model = tiny_model(tmp_path / "plain", family, rope_parameters=dict(BASE))
    scaled = tiny_model(tmp_path / "scaled", family, rope_parameters=BASE | YARN)
    with engine(model, skip_tokenizer_init=True, hf_overrides={"rope_parameters": YARN}) as llm:
        generations = generate(llm, token_prompts([9, 200]))
    assert errors(generations, reference_logprobs(scaled, generations)).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "rope", "positions"),
    [
        ("llama", DYNAMIC, 64),
        pytest.param("qwen3", DYNAMIC, 64, marks=full),
        pytest.param("llama", LONG, 512, marks=full),
        pytest.param("qwen3", LONG, 512, marks=full),
    ],
)
def test_a_context_with_two_tables_is_refused_and_not_the_default(
    tmp_path, family, rope, positions
):
    model = tiny_model(
        tmp_path, family, max_position_embeddings=positions, rope_parameters=dict(rope)
    )
    with (
        pytest.raises(Refusal, match=r"context is 512 tokens\. Pass --max-model-len 64\."),
        engine(model, skip_tokenizer_init=True, max_model_len=512),
    ):
        pass
    with engine(model, skip_tokenizer_init=True, max_model_len=None) as llm:
        with pytest.raises(Exception, match="64"):
            generate(llm, token_prompts([200]))
        generations = generate(llm, token_prompts([5, 56]))
    assert errors(generations, reference_logprobs(model, generations)).max() < 1e-3


@full
def test_a_context_beyond_the_table_is_refused(tmp_path):
    model = tiny_model(tmp_path, "qwen3", max_position_embeddings=64)
    with (
        pytest.raises(Refusal, match="ends at 64 positions"),
        engine(model, {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}, skip_tokenizer_init=True),
    ):
        pass
