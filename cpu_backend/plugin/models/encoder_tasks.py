"""Our encoders as vLLM's embedding, sequence classification and token classification models."""

import re
from collections import OrderedDict

import torch
from torch import nn
from transformers.activations import ACT2FN
from vllm.config import VllmConfig
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.tokwise import pooler_for_token_classify
from vllm.model_executor.models.interfaces import SupportsCrossEncoding
from vllm.model_executor.models.interfaces_base import attn_type, default_pooling_type
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix

from cpu_backend.plugin.models.deberta import Deberta
from cpu_backend.plugin.models.distilbert import DistilBert
from cpu_backend.plugin.models.encoder import Encoder, Weights
from cpu_backend.plugin.models.mpnet import MPNet

_FAMILIES: dict[str, type[Encoder]] = {
    "deberta": Deberta,
    "deberta-v2": Deberta,
    "distilbert": DistilBert,
    "mpnet": MPNet,
}
_BASE_MODEL = r"^(deberta|distilbert|mpnet)\."
_COMMON_RENAMES: dict[str, str | None] = {
    r"^pooler\..*|.*\.position_ids$": None,
    r"^embeddings\.LayerNorm\.": "encoder.embedding_norm.",
    r"^embeddings\.": "encoder.",
    r"^encoder\.layer\.": "encoder.layers.",
    r"\.intermediate\.dense\.": ".up_proj.",
    r"\.output\.dense\.": ".down_proj.",
    r"\.output\.LayerNorm\.": ".output_norm.",
}


@attn_type("encoder_only")
@default_pooling_type(seq_pooling_type="CLS", tok_pooling_type="ALL")
class _EncoderModel(nn.Module):
    is_pooling_model = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        family = _FAMILIES[self.config.model_type]
        self.encoder = family(vllm_config, maybe_prefix(prefix, "encoder"))
        self._head_renames: dict[str, str | None] = {}

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.encoder.word_embeddings(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self.encoder(input_ids, positions, token_type_ids)

    def load_weights(self, weights: Weights) -> set[str]:
        renames = {_BASE_MODEL: "", **self._head_renames, **self.encoder.renames, **_COMMON_RENAMES}
        mapper = WeightsMapper(
            orig_to_new_regex={re.compile(old): new for old, new in renames.items()},
            orig_to_new_stacked={f".{each}_proj": (".qkv_proj", each) for each in "qkv"},
        )
        return AutoWeightsLoader(self).load_weights(self.encoder.convert(weights), mapper=mapper)


class EncoderForEmbedding(_EncoderModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.pooler = DispatchPooler.for_embedding(vllm_config.model_config.pooler_config)


class EncoderForSequenceClassification(_EncoderModel, SupportsCrossEncoding):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        model, hidden = vllm_config.model_config, self.config.hidden_size
        self.head = nn.Sequential(
            OrderedDict(
                dense=nn.Linear(hidden, hidden, dtype=model.head_dtype),
                activation=ACT2FN[self.encoder.head_activation],
                labels=nn.Linear(hidden, self.config.num_labels, dtype=model.head_dtype),
            )
        )
        for theirs, ours in zip(self.encoder.sequence_head, ("dense", "labels"), strict=True):
            self._head_renames[rf"^{re.escape(theirs)}\."] = f"head.{ours}."
        self.pooler = DispatchPooler.for_seq_cls(model.pooler_config, classifier=self.head)


class EncoderForTokenClassification(_EncoderModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        model, config = vllm_config.model_config, self.config
        self.classifier = nn.Linear(config.hidden_size, config.num_labels, dtype=model.head_dtype)
        self.pooler = pooler_for_token_classify(model.pooler_config, classifier=self.classifier)
