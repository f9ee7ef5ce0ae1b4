"""The tensors of ordinary checkpoints that no result depends on."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property

import transformers
from vllm.config import ModelConfig

from cpu_backend.plugin.quantization.readers import RUN_TIME_SCALES

_DERIVED = re.compile(
    r"(^|\.)((original_)?inv_freq|(cos|sin)_cached|rope\.freqs|(position|token_type)_ids"
    r"|masked_bias|causal_mask|(attn|attention)\.bias|num_batches_tracked|_extra_state)$"
)
# Multi-token prediction, and the image-generating half of a unified model.
_OTHER_OUTPUTS = re.compile(r"(^|[._])(mtp|nextn|moe_gen)([._]|$)")
_TASK_HEAD = re.compile(r"(^|\.)(cls|pooler|classifier|score|qa_outputs|v_head|\w*predictions)\.")
_OUTPUT_HEAD = re.compile(r"(^|\.)(\w*lm_head|embed_out|output_layer)\.|^(output|proj_out)\.")
_TOWER = re.compile(
    r"[^.]*(vision|visual|image|video|audio|sound|speech|resampler|projector)[^.]*\."
)
_BLOCK = re.compile(r"\.(\d+)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers")


def is_derived(name: str) -> bool:
    """Whether it is a table, mask or scale that is computed at run time."""
    return bool(_DERIVED.search(name)) or name.endswith(RUN_TIME_SCALES)


def in_block(name: str) -> bool:
    return bool(_BLOCK.search(name))


def mtp_layers(config: ModelConfig) -> int:
    """How many layers for multi-token prediction its config.json names."""
    return max(getattr(config.hf_text_config, key, 0) or 0 for key in _MTP_COUNTS)


def predicts_further_tokens(name: str, config: ModelConfig) -> bool:
    count, block = mtp_layers(config), _BLOCK.search(name)
    if count and block and int(block[1]) - config.hf_text_config.num_hidden_layers in range(count):
        return True
    return bool(_OTHER_OUTPUTS.search(name))


class Needless:
    """Judges the tensors that a model has not read, given the names of those that it has."""

    def __init__(self, model_config: ModelConfig, read: Collection[str]) -> None:
        self._config, self._hf_config = model_config, model_config.hf_config
        self._read_modules = {module for name in read for module in _modules_of(name)}

    def __contains__(self, name: str) -> bool:
        return (
            is_derived(name)
            or predicts_further_tokens(name, self._config)
            or self._is_idle_head(name)
            or self._is_idle_tower(name)
            or any(re.search(pattern, name) for pattern in self._ignored_by_transformers)
        )

    def is_needed_head(self, name: str) -> bool:
        """Whether it lies in the output head of a model that generates."""
        head = _OUTPUT_HEAD.search(name)
        if (
            self._config.runner_type == "pooling"
            or not head
            or predicts_further_tokens(name, self._config)
        ):
            return False
        # A model may hold further decoders, as for speech, each with a head of its own.
        owner = name[: head.start()]
        return not owner or f"{owner}." in self._read_modules

    def _is_idle_head(self, name: str) -> bool:
        pools = self._config.runner_type == "pooling"
        head = _TASK_HEAD.search(name) or (_OUTPUT_HEAD.search(name) if pools else None)
        return head is not None and name[: head.end()] not in self._read_modules

    def _is_idle_tower(self, name: str) -> bool:
        """A tower may be switched off, or end at the layer whose features the model takes."""
        modules = list(_modules_of(name))
        if self._config.is_multimodal_model and modules and modules[0] not in self._read_modules:
            return True
        tower = _TOWER.search(name)
        if tower is None:
            return False
        if name[: tower.end()] not in self._read_modules:
            return True
        if block := _BLOCK.search(name):
            unread = name[: block.end()] not in self._read_modules
            return unread and int(block[1]) < self._tower_depth
        return modules[-1] not in self._read_modules

    @cached_property
    def _tower_depth(self) -> int:
        parts = [
            each
            for each in vars(self._hf_config).values()
            if isinstance(each, transformers.PreTrainedConfig)
            and each is not self._config.hf_text_config
        ]
        depths = (getattr(part, key, None) for part in parts for key in _DEPTHS)
        return max((depth for depth in depths if isinstance(depth, int)), default=0)

    @cached_property
    def _ignored_by_transformers(self) -> list[str]:
        classes = (
            getattr(transformers, name, None) for name in self._hf_config.architectures or ()
        )
        lists = (getattr(each, "_keys_to_ignore_on_load_unexpected", None) for each in classes)
        return [pattern for patterns in lists for pattern in patterns or ()]


def _modules_of(name: str) -> Iterator[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))
