"""What is swept: each architecture that vLLM registers and transformers defines, and some more."""

import transformers
from vllm import ModelRegistry

from tests.sweep.published import VARIANTS

# vLLM runs these by converting a decoder, or through transformers' own definition.
_UNREGISTERED = (
    "AlbertModel",
    "CamembertModel",
    "ElectraForSequenceClassification",
    "Gemma2ForSequenceClassification",
    "LlamaForSequenceClassification",
    "Qwen3ForSequenceClassification",
    "Qwen3ForTokenClassification",
    "Qwen3Model",
)
_CLASS_NAMES = {"PhiMoEForCausalLM": "PhimoeForCausalLM"}
# These are not served: they draft for another model.
_DRAFTERS = ("MuseGlimmerAssistantModel",)


def names():
    """A name is an architecture, or that and a variant after a colon."""
    known = {*dir(transformers), *_CLASS_NAMES} - set(_DRAFTERS)
    return sorted({*ModelRegistry.get_supported_archs() & known, *_UNREGISTERED, *VARIANTS})


def model_class(architecture):
    return getattr(transformers, _CLASS_NAMES.get(architecture, architecture))
