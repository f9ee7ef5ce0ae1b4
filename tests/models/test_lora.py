"""PunicaWrapperCPU made with peft, against peft."""

import pytest
import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest

from cpu_backend.plugin.layers import lora
from tests.engine.support import engine
from tests.models import small
from tests.models.adapters import edit, errors_of, make_adapter

TARGETS = {
    1: ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    2: ["v_proj", "up_proj"],
    3: ["q_proj", "lm_head", "embed_tokens"],
}
OPTIONS = {**small.OPTIONS, "enable_lora": True, "max_loras": 3, "max_cpu_loras": 3}
OPTIONS |= {"enable_lora_embedding_modules": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small.small_model(tmp_path_factory.mktemp("base"), "qwen3")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [make_adapter(base, folder / f"a{n}", n, names) for n, names in TARGETS.items()]


class TestOneEngine:
    @pytest.fixture(scope="class")
    def llm(self, base):
        with engine(base, **OPTIONS) as running:
            yield running

    def test_different_adapters_share_a_replayed_batch(self, llm, base, adapters):
        assert small.native_share(llm) == 1
        assert errors_of(llm, base, adapters).max() < small.TOLERANCE

    def test_add_pin_list_and_remove(self, llm, base, adapters, tmp_path):
        core = llm.llm_engine
        for number in core.list_loras():
            assert core.remove_lora(number)
        assert all(map(core.add_lora, adapters)) and core.pin_lora(1)
        assert core.add_lora(make_adapter(base, tmp_path / "a4", 4, ["o_proj"]))
        assert core.list_loras() == {1, 3, 4}
        assert errors_of(llm, base, adapters[::-1]).max() < small.TOLERANCE

    def test_a_mismatched_adapter_fails_only_its_request(self, llm, base, adapters, tmp_path):
        other = small.small_model(tmp_path / "other", "qwen3", hidden_size=64)
        misfit = make_adapter(other, tmp_path / "misfit", 1, ["q_proj"])
        with pytest.raises(ValueError, match="misfit was made for another model"):
            errors_of(llm, base, [LoRARequest("misfit", 9, misfit.lora_path)])
        assert errors_of(llm, base, adapters[:1]).max() < small.TOLERANCE

    def test_whole_tables_pass_if_they_are_the_models_own(self, llm, base, tmp_path):
        whole = make_adapter(base, tmp_path / "whole", 11, TARGETS[3], save_tables=True)
        assert errors_of(llm, base, [whole]).max() < small.TOLERANCE
        edit(whole, lambda t: t["base_model.model.lm_head.base_layer.weight"][7].neg_())
        with pytest.raises(ValueError, match="replaces lm_head whole"):
            llm.llm_engine.add_lora(LoRARequest("changed", 12, whole.lora_path))

    @pytest.mark.parametrize("vocabulary", [500, 600])
    @pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
    def test_another_vocabulary_is_refused_each_time(self, llm, base, tmp_path, layer, vocabulary):
        other = small.small_model(tmp_path / "other", "qwen3", vocab_size=vocabulary)
        misfit = make_adapter(other, tmp_path / "misfit", 13, [layer])
        for _ in range(2):
            with pytest.raises(ValueError, match=f"made for another model.*{vocabulary}"):
                errors_of(llm, base, [misfit])
        assert errors_of(llm, base, []).max() < small.TOLERANCE

    def test_eager_steps_match_and_not_with_a_broken_op(self, llm, base, adapters, monkeypatch):
        llm.collective_rpc(lambda worker: worker.model_runner.forget_recording())
        assert errors_of(llm, base, adapters).max() < small.TOLERANCE
        adapt = lora.adapt
        monkeypatch.setattr(
            lora, "adapt", lambda o, x, ids, *more: adapt(o, x, ids.clamp(max=1), *more)
        )
        assert errors_of(llm, base, adapters).max() > 10 * small.TOLERANCE


def test_grouped_products():
    wrapper = lora.PunicaWrapperCPU(8, 8, "cpu")
    wrapper.update_metadata(LoRAMapping((7, 0, 5), (7, 0, 5)), [5, 7], 3, 100)
    x, y = torch.randn(3, 4, 20), torch.randn(3, 4, 12)
    a, b = torch.randn(2, 4, 20, 8).mT, torch.randn(2, 1, 12, 8).expand(-1, 4, -1, -1)
    change = torch.einsum("tgi,tgri,tgor->tgo", x, a[[1, 0, 0]], b[[1, 0, 0]])
    expected = y + change * torch.tensor([1, 0, 1])[:, None, None]
    wrapper.add_lora_grouped_linear(y, x, a, b)
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)


def test_a_layer_that_the_checkpoint_holds_fused(tmp_path):
    base = small.small_model(tmp_path / "base", "phi3")
    fused = make_adapter(base, tmp_path / "fused", 1, ["qkv_proj", "gate_up_proj"])
    with engine(base, **small.OPTIONS, enable_lora=True) as llm:
        assert errors_of(llm, base, [fused]).max() < small.TOLERANCE


@pytest.mark.full
def test_a_tied_head(tmp_path):
    base = small.small_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    apart = make_adapter(base, tmp_path / "apart", 1, TARGETS[3], save_tables=True)
    tied = make_adapter(base, tmp_path / "tied", 2, ["embed_tokens"], ensure_weight_tying=True)
    with engine(base, **OPTIONS) as llm:
        assert errors_of(llm, base, [apart, tied]).max() < small.TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"quantization": "cpu_int8"}, 0.1),
        ({"tensor_parallel_size": 2}, 1e-3),
        ({"pipeline_parallel_size": 2}, 1e-3),
    ],
)
def test_over_a_quantized_or_sharded_base(base, adapters, tmp_path, options, limit):
    deep = small.small_model(tmp_path / "deep", "qwen3", num_hidden_layers=3)
    wide = small.small_model(tmp_path / "wide", "qwen3", vocab_size=600)
    whole = make_adapter(base, tmp_path / "whole", 4, TARGETS[3], save_tables=True)
    with engine(base, **OPTIONS, **options) as llm:
        for other, layer, message in ((deep, "q_proj", "layers.2"), (wide, "lm_head", "600")):
            with pytest.raises((ValueError, RuntimeError), match=f"The adapter misfit.*{message}"):
                llm.llm_engine.add_lora(make_adapter(other, tmp_path / "misfit", 9, [layer]))
        assert llm.llm_engine.list_loras() == set()
        assert errors_of(llm, base, [*adapters, whole]).mean() < limit
