"""Each of these fails once vLLM has made a patch in compat/loading.py needless."""

import inspect
import json

import torch
from safetensors.torch import save_file
from transformers import Ministral3Config, Qwen3Config
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.transformers_utils.config import checkpoint_has_lm_head, get_config


def test_vllm_drops_a_bias_without_a_word():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    assert AutoWeightsLoader(model).load_weights([("0.bias", torch.ones(1))]) == set()


def test_vllm_prefers_older_shards_and_looks_for_a_head_in_them(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "model.safetensors")
    save_file({"lm_head.weight": torch.ones(1)}, old := tmp_path / "old.safetensors")
    index = {"weight_map": {"lm_head.weight": old.name}}
    (file := tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = DefaultModelLoader(LoadConfig())._prepare_weights(str(tmp_path), None, None, True, None)
    assert found[1] == [str(old)]
    file.unlink()
    assert checkpoint_has_lm_head(str(tmp_path))


def test_vllm_loses_the_base_in_an_override():
    config = Qwen3Config(rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    apply = inspect.unwrap(ModelConfig._apply_dict_overrides)
    apply(config, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}})
    assert "rope_theta" not in config.rope_parameters


def test_vllm_misses_settings_that_lie_elsewhere(tmp_path):
    Ministral3Config(architectures=["Ministral3ForCausalLM"]).save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    config = get_config(tmp_path, trust_remote_code=False)
    assert not {"quantization_config", "llama_4_scaling"} & vars(config).keys()
