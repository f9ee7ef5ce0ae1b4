"""What `--speculative-config` may not ask for."""

from collections.abc import Iterator
from functools import cache

from transformers import AutoTokenizer
from vllm.config import ModelConfig, VllmConfig

_METHODS = ("ngram", "ngram_gpu", "draft_model", "mtp", "eagle3")
_LACKED = (
    "attention_backend",
    "enable_adaptive_verification",
    "kv_cache_dtype",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",
    "prefill_context_kv_only",
)
# A base model and its chat model differ in a few special tokens, which costs only those drafts.
_LEAST_SHARED = 0.99


def problems(config: VllmConfig) -> Iterator[str]:
    speculation = config.speculative_config
    if speculation is None:
        return
    if speculation.method not in _METHODS:
        yield (
            f"cpu-backend does not support the speculative method {speculation.method}. Use ngram, "
            "mtp or eagle3, or name a small model with the same vocabulary."
        )
    options = [name for name in _LACKED if getattr(speculation, name, None)]
    if speculation.rejection_sample_method != "standard":
        options.append("rejection_sample_method")
    for name in options:
        yield f"cpu-backend does not support {name}. Remove it from --speculative-config."
    if speculation.method in _METHODS[2:] and config.model_config.is_attention_free:
        yield (
            f"{config.model_config.model} has no attention, beside whose cache a drafter could "
            "keep its own. Use the method ngram."
        )
    if speculation.method == "draft_model":
        yield from _draft_problems(config, speculation.draft_model_config)


def _draft_problems(config: VllmConfig, draft: ModelConfig) -> Iterator[str]:
    target = config.model_config
    if draft.is_hybrid or draft.is_attention_free or draft.use_mla or draft.is_multimodal_model:
        yield (
            f"{draft.model} cannot draft: that takes a text model with ordinary attention. Name "
            "another in --speculative-config, or use the method ngram."
        )
    if target.skip_tokenizer_init:
        return
    shared = _shared_tokens(
        (target.tokenizer, target.tokenizer_revision), (draft.model, draft.revision)
    )
    if shared < _LEAST_SHARED:
        yield (
            f"The draft model {draft.model} has another vocabulary than {target.model}: only "
            f"{shared:.0%} of their tokens have the same id. Name a model of the same family."
        )


@cache
def _shared_tokens(*sources: tuple[str, str | None]) -> float:
    try:
        tokenizers = [
            AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
            for name, revision in sources
        ]
    except (OSError, ValueError):  # A draft model need not bring a tokenizer.
        return 1.0
    if any(len(each) <= len(each.all_special_ids) for each in tokenizers):  # Nor may it be empty.
        return 1.0
    one, other = (each.get_vocab().items() for each in tokenizers)
    return len(one & other) / min(len(one), len(other))
