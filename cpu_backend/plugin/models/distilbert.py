"""DistilBERT: BERT without token types."""

from typing import ClassVar

from cpu_backend.plugin.models.encoder import Encoder, Sizes


class DistilBert(Encoder):
    renames: ClassVar[dict[str, str | None]] = {
        r"^vocab_.*": None,
        r"^transformer\.layer\.": "encoder.layers.",
        r"\.attention\.([qkv])_lin\.": r".\1_proj.",
        r"\.attention\.out_lin\.": ".o_proj.",
        r"\.sa_layer_norm\.": ".attention_norm.",
        r"\.ffn\.lin1\.": ".up_proj.",
        r"\.ffn\.lin2\.": ".down_proj.",
        r"\.output_layer_norm\.": ".output_norm.",
    }
    sequence_head = ("pre_classifier", "classifier")
    head_activation = "relu"

    def read_sizes(self) -> Sizes:
        config = self.config
        head_size = config.dim // config.n_heads
        return Sizes(
            intermediate=config.hidden_dim,
            activation=config.activation,
            epsilon=1e-12,
            head_size=head_size,
            scale=head_size**-0.5,
            positions=config.max_position_embeddings,
        )
