"""Checks a request before it reaches a step, where a fault would end the engine."""

from __future__ import annotations

import copy
import itertools
from typing import TYPE_CHECKING

from cpu_backend.plugin.compat.patching import Original

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.inputs import SingletonInput
    from vllm.sampling_params import BeamSearchParams, SamplingParams
    from vllm.v1.engine.input_processor import InputProcessor


def check_prompt(
    validate: Original, processor: InputProcessor, prompt: SingletonInput, prompt_type: str
) -> None:
    """A token needs an embedding, unless it stands where media or a prompt's own embeddings do."""
    from vllm.exceptions import VLLMValidationError

    validate(processor, prompt, prompt_type)
    ids = list(prompt.get("prompt_token_ids") or ())
    if (embeddings := prompt.get("prompt_embeds")) is not None:
        width = processor.model_config.get_inputs_embeds_size()
        if embeddings.shape[1:] != (width,) or not embeddings.is_floating_point():
            raise VLLMValidationError(
                f"prompt_embeds is {embeddings.dtype} {list(embeddings.shape)}, and this model "
                f"takes floats as [tokens, {width}].",
                parameter="prompt_embeds",
            )
        ids = list(itertools.compress(ids, prompt.get("is_token_ids") or ()))
    for place in itertools.chain(*prompt.get("mm_placeholders", {}).values()):
        for first, last in place.extract_embeds_range():
            ids[first : last + 1] = [0] * (last + 1 - first)
    if (largest := max(ids, default=-1)) >= processor.model_config.get_vocab_size() > 0:
        raise VLLMValidationError(f"Token id {largest} is out of vocabulary")


def allow_beams_beside_drafts(
    configure: Original, beams: BeamSearchParams, params: SamplingParams, config: VllmConfig
) -> None:
    without_drafts = copy.copy(config)
    without_drafts.speculative_config = None
    configure(beams, params, without_drafts)
