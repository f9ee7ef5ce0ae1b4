"""Draft heads in plain PyTorch, on transformers' layers, and their published file layouts."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from tests.models import small


class Head(nn.Module):
    """forward(states, next tokens) gives logits, and the states for further drafts."""

    def roughen(self):
        for name, weight in self.named_parameters():
            weight.data += torch.randn_like(weight) * (0.3 if "norm" in name else 0.05)
        return self

    def drafted_logits(self, target, known, drafts):
        """For the token that follows `known` and `drafts`."""
        tokens = torch.tensor([[*known, *drafts]])
        states = self.states_of(target, tokens[:, : len(known) - 1])
        while True:
            logits, own = self(target, states, tokens[:, 1 : states.shape[1] + 1])
            if states.shape[1] + 1 == tokens.shape[1]:
                return logits[0, -1]
            states = torch.cat((states, own[:, -1:]), 1)


class MTP(Head):
    def __init__(self, model_type):
        super().__init__()
        self.is_qwen = model_type == "qwen3_5_text"
        own = {"layer_types": ["full_attention"]} if self.is_qwen else {"first_k_dense_replace": 0}
        self.block = AutoModel.from_config(
            small.small_config(model_type, num_hidden_layers=1, **own)
        )
        width, norm = self.block.config.hidden_size, type(self.block.norm)
        self.token_norm, self.state_norm = (
            norm(width, self.block.config.rms_norm_eps) for _ in "ab"
        )
        self.join = nn.Linear(2 * width, width, bias=False)

    def states_of(self, target, tokens):
        with torch.no_grad():
            return target.model(tokens, use_cache=False).last_hidden_state

    def forward(self, target, states, tokens):
        embeddings = target.model.embed_tokens(tokens)
        if not self.is_qwen:  # vLLM's DeepSeek leaves out the first.
            embeddings = torch.cat((embeddings[:, :1] * 0, embeddings[:, 1:]), 1)
        joined = self.join(torch.cat((self.token_norm(embeddings), self.state_norm(states)), -1))
        own = self.block(inputs_embeds=joined, use_cache=False).last_hidden_state
        return target.lm_head(own), own

    def save(self, model, scratch):
        """Into the target's checkpoint, where it needs no --speculative-config."""
        config = json.loads(Path(model, "config.json").read_text())
        self.block.save_pretrained(scratch)
        block = load_file(scratch / "model.safetensors")
        block = {re.sub("^model\\.|^language_model\\.", "", name): t for name, t in block.items()}
        layer = {name.removeprefix("layers.0."): t for name, t in block.items() if "layers" in name}
        parts = (self.join, self.token_norm, self.state_norm, self.block.norm)
        if self.is_qwen:
            prefix, config["mtp_num_hidden_layers"] = "mtp.", 1
            names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
            layer = {f"layers.0.{name}": t for name, t in layer.items()}
        else:
            prefix = f"model.layers.{config['num_hidden_layers']}."
            config["num_nextn_predict_layers"] = 1
            names = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
        layer |= {f"{n}.weight": each.weight.data for n, each in zip(names, parts, strict=True)}
        file = Path(model, "model.safetensors")
        weights = {**load_file(file), **{prefix + name: t for name, t in layer.items()}}
        save_file({name: t.clone() for name, t in weights.items()}, file, {"format": "pt"})
        Path(model, "config.json").write_text(json.dumps(config))


class Eagle3(Head):
    LAYERS = (1, 2, 3)

    def __init__(self):
        super().__init__()
        config = self.config = small.small_config("llama", num_hidden_layers=1)
        config._attn_implementation = "sdpa"
        width = config.hidden_size
        self.fc = nn.Linear(3 * width, width, bias=False)
        layer = self.midlayer = llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm, self.norm = (
            llama.LlamaRMSNorm(width, config.rms_norm_eps) for _ in "ab"
        )
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)
        # Like the published ones, it knows only a part of the vocabulary.
        self.tokens = torch.tensor([each for each in range(config.vocab_size) if each % 16])
        self.lm_head = nn.Linear(width, len(self.tokens), bias=False)

    def states_of(self, target, tokens):
        with torch.no_grad():
            layers = target.model(tokens, use_cache=False, output_hidden_states=True).hidden_states
        return self.fc(torch.cat([layers[number] for number in self.LAYERS], -1))

    def forward(self, target, states, tokens):
        layer, embeddings = self.midlayer, target.model.embed_tokens(tokens)
        joined = torch.cat((layer.input_layernorm(embeddings), layer.hidden_norm(states)), -1)
        rotation = self.rotary(states, torch.arange(tokens.shape[1])[None])
        states = states + layer.self_attn(joined, rotation, None)[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        logits = torch.full((*tokens.shape, self.config.vocab_size), -torch.inf)
        logits[..., self.tokens] = self.lm_head(self.norm(states))
        return logits, states

    def save(self, model, scratch):
        config = self.config.to_dict() | {"architectures": ["LlamaForCausalLM"], "dtype": "float32"}
        config |= {"draft_vocab_size": len(self.tokens), "tie_word_embeddings": False}
        config["eagle_aux_hidden_state_layer_ids"] = self.LAYERS
        scratch.mkdir()
        (scratch / "config.json").write_text(json.dumps(config))
        known = torch.zeros(self.config.vocab_size, dtype=torch.bool).index_fill(
            0, self.tokens, True
        )
        maps = {"d2t": self.tokens - torch.arange(len(self.tokens)), "t2d": known}
        save_file(self.state_dict() | maps, scratch / "model.safetensors", {"format": "pt"})
        return {"method": "eagle3", "model": str(scratch), "num_speculative_tokens": 4}


def make(folder, model_type):
    """A small model's folder, that model, and a new head for it."""
    is_eagle = model_type == "llama"
    model = small.small_model(folder, model_type, **{"num_hidden_layers": 4} if is_eagle else {})
    target = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    return model, target, Eagle3() if is_eagle else MTP(model_type)


def fit(head, target, sequences, steps=60):
    """To predict these tokens two places ahead, from the target's states and from its own."""
    optimizer, tokens = torch.optim.Adam(head.parameters(), 4e-3), torch.tensor(sequences)
    for _ in range(steps):
        states, loss = head.states_of(target, tokens[:, :-2]), 0
        for _ in range(2):
            logits, own = head(target, states, tokens[:, 1:-1])
            losses = nn.functional.cross_entropy(logits.mT, tokens[:, 2:], reduction="none")
            loss += losses[losses.isfinite()].mean()
            states = torch.cat((states[:, :1], own[:, :-1]), 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
