"""Classifiers whose head vLLM computes as it loads, from the output head's rows for some tokens."""

from vllm.config import ModelConfig
from vllm.tokenizers import get_tokenizer

from cpu_backend.errors import Refusal


def token_ids(config: ModelConfig) -> list[int]:
    """The rows that such a head is made of; none for any other model."""
    if not (tokens := _tokens(config)):
        return []
    tokenizer = get_tokenizer(
        config.tokenizer,
        revision=config.tokenizer_revision,
        tokenizer_mode=config.tokenizer_mode,
        trust_remote_code=config.trust_remote_code,
    )
    ids = [tokenizer.convert_tokens_to_ids(token) for token in tokens]
    for token, row in zip(tokens, ids, strict=True):
        if row is None or tokenizer.convert_ids_to_tokens([row]) != [token]:
            raise Refusal(
                f"classifier_from_token names {token!r}, which is not a token of "
                f"{config.tokenizer}. Spell it as the tokenizer's vocabulary does."
            )
    return ids


def require_source(config: ModelConfig, tables: int) -> None:
    """vLLM deletes the output head before it looks for missing weights."""
    parts = (config.hf_config, config.hf_text_config)
    tied = any(getattr(part, "tie_word_embeddings", False) for part in parts)
    if _tokens(config) and not tied and tables < 2:
        raise Refusal(
            "The checkpoint lacks the output head from which classifier_from_token takes its "
            "rows. Use the checkpoint of the generating model, or remove that setting."
        )


def _tokens(config: ModelConfig) -> list[str]:
    parts = (config.hf_config, config.hf_text_config)
    stated = (getattr(part, "classifier_from_token", None) for part in parts)
    return next(filter(None, stated), []) if config.runner_type == "pooling" else []
