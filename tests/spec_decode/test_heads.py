"""MTP and EAGLE-3 heads, against plain PyTorch."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cpu_backend.errors import Refusal
from cpu_backend.plugin.spec_decode.head import Head
from tests.engine.support import engine, generate, token_prompts, two_cpus
from tests.models import small
from tests.spec_decode import heads
from tests.spec_decode.support import counts, drafter_of
from tests.spec_decode.test_same_bits import require_the_same_bits, with_tokenizer

pytestmark = pytest.mark.usefixtures("cheap_drafts")
full = pytest.mark.full
KINDS = ["qwen3_5_text", *(pytest.param(each, marks=full) for each in ("llama", "deepseek_v3"))]
OPTIONS = {**small.OPTIONS, "disable_log_stats": False}


@pytest.mark.parametrize("model_type", KINDS)
def test_a_fitted_head_matches_pytorch_and_is_accepted(tmp_path, monkeypatch, model_type):
    model, target, head = heads.make(tmp_path / "model", model_type)
    prompts = token_prompts([8, 8])
    sequences = target.generate(
        torch.tensor(prompts), do_sample=False, max_new_tokens=40, eos_token_id=None
    )
    heads.fit(head.roughen(), target, sequences.tolist())
    asked, seen, real = head.save(model, tmp_path / "head"), [], Head.logits

    def watched(self, lengths):
        logits = real(self, lengths)
        for row, (req_index, length) in zip(logits, lengths.items(), strict=True):
            tokens, known = (
                self._batch.first_tokens(req_index, length),
                self._batch.num_known(req_index),
            )
            seen.append((tokens[:known].tolist(), tokens[known:].tolist(), row.clone()))
        return logits

    monkeypatch.setattr(Head, "logits", watched)
    with engine(model, speculative_config=asked, **OPTIONS) as llm:
        assert "head" in drafter_of(llm)
        fitted = generate(llm, prompts, 40)
        accepted = counts(llm)[1]
        for _ in ("cut across steps", "from the prefix cache"):
            generate(llm, small.PROMPTS[2:], 4)
    assert [each.prompt + each.tokens for each in fitted] == sequences.tolist()
    assert accepted > 40
    assert {len(drafts) for _, drafts, _ in seen} >= {0, 1, 2}
    with torch.no_grad():
        for known, drafts, logits in seen[:-10:3] + seen[-10:]:
            expected = head.drafted_logits(target, known, drafts)
            torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-3)


@full
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_5_text", {"quantization": "cpu_int4"}),
        ("deepseek_v3", {}),
        ("llama", {}),
        pytest.param("qwen3_5_text", {"tensor_parallel_size": 2}, marks=two_cpus),
    ],
)
def test_a_head_changes_no_bit(tmp_path, model_type, options):
    model, _, head = heads.make(tmp_path / "model", model_type)
    asked = head.roughen().save(with_tokenizer(model), tmp_path / "head")
    require_the_same_bits(model, drafter="head", speculative_config=asked, **options)


@full
@pytest.mark.parametrize("lost", ["mtp.", "mtp.fc."])
def test_a_head_without_its_weights_steps_aside_unless_asked_for(tmp_path, lost):
    model, _, head = heads.make(tmp_path / "model", "qwen3_5_text")
    head.save(model, tmp_path / "head")
    file = Path(model, "model.safetensors")
    kept = {name: t.clone() for name, t in load_file(file).items() if not name.startswith(lost)}
    save_file(kept, file, {"format": "pt"})
    assert json.loads(Path(model, "config.json").read_text())["mtp_num_hidden_layers"] == 1
    with engine(model, **OPTIONS) as llm:
        assert drafter_of(llm) == "each request's own text"
        assert small.errors_of(llm, model).max() < small.TOLERANCE
    asked = {"method": "mtp", "num_speculative_tokens": 2}
    with (
        pytest.raises(Refusal, match=r"no layers for multi-token|fc\.weight"),
        engine(model, speculative_config=asked, **OPTIONS),
    ):
        pass
