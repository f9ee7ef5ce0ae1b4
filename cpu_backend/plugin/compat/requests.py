"""Patches that check a request before it reaches a step, where a fault would end the engine."""

import functools
import itertools
from typing import Any

from cpu_backend.plugin.compat import outputs


def install() -> None:
    outputs.install()
    _bound_token_ids()


def _bound_token_ids() -> None:
    """Fail a request with a token that has no embedding, and not the engine.

    For a multimodal model, vLLM accepts any that the tokenizer knows. Those may stand where media
    do. The platform's own check of a request is not told the model.
    """
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    validate = InputProcessor._validate_model_input

    @functools.wraps(validate)
    def validate_for_model(processor: Any, prompt: Any, prompt_type: str) -> None:
        validate(processor, prompt, prompt_type)
        ids = list(prompt.get("prompt_token_ids") or ())
        for place in itertools.chain(*prompt.get("mm_placeholders", {}).values()):
            for first, last in place.extract_embeds_range():
                ids[first : last + 1] = [0] * (last + 1 - first)
        if (largest := max(ids, default=-1)) >= processor.model_config.get_vocab_size() > 0:
            raise VLLMValidationError(f"Token id {largest} is out of vocabulary")

    InputProcessor._validate_model_input = validate_for_model
