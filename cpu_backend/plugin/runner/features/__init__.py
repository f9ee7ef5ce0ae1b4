"""What some models and configurations add to the step. Each feature has a file of its own."""

from cpu_backend.plugin.runner.features.built_metadata import BuiltMetadata
from cpu_backend.plugin.runner.features.draft_states import DraftStates
from cpu_backend.plugin.runner.features.encoder_decoder import EncoderDecoder
from cpu_backend.plugin.runner.features.feature import Feature
from cpu_backend.plugin.runner.features.kv_transfer import KVTransfer
from cpu_backend.plugin.runner.features.lora import LoRA
from cpu_backend.plugin.runner.features.media import Media
from cpu_backend.plugin.runner.features.mrope import MRoPE
from cpu_backend.plugin.runner.features.pipeline import Pipeline
from cpu_backend.plugin.runner.features.pooling import Pooling
from cpu_backend.plugin.runner.features.position_table import PositionTable
from cpu_backend.plugin.runner.features.prompt_embeds import PromptEmbeds
from cpu_backend.plugin.runner.features.token_types import TokenTypes

__all__ = [
    "BuiltMetadata",
    "DraftStates",
    "EncoderDecoder",
    "Feature",
    "KVTransfer",
    "LoRA",
    "MRoPE",
    "Media",
    "Pipeline",
    "Pooling",
    "PositionTable",
    "PromptEmbeds",
    "TokenTypes",
]
