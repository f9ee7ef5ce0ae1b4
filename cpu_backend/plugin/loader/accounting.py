"""Every tensor of a checkpoint is used, known to be needless, or refused.

vLLM's loaders pass over some tensors for which the model has no place, and cut others to size.
"""

import re
import textwrap
from collections.abc import Callable, Iterator

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.models.interfaces_base import VllmModel

from cpu_backend.errors import Refusal
from cpu_backend.plugin.compat import patches
from cpu_backend.plugin.loader import needless, resaved, token_head
from cpu_backend.plugin.loader.file_pages import FilePages
from cpu_backend.plugin.loader.read_counter import ReadCounter
from cpu_backend.plugin.quantization import exported, readers
from cpu_backend.plugin.quantization.readers import Weights
from cpu_backend.plugin.quantization.scheme import EXPORTED, Scheme
from cpu_backend.plugin.quantization.tensor import QuantizedTensor

_CURE = "Check that config.json and --hf-overrides belong to these weights."
_MOST_NAMED = 4


class Ledger:
    """Follows a checkpoint's tensors through `model.load_weights`."""

    def __init__(self, model: VllmModel, config: ModelConfig, scheme: Scheme | None) -> None:
        self._config = config
        self._pages = FilePages()
        self._reads = ReadCounter(on_write=self._pages.stop)
        self._shapes: dict[str, torch.Size] = {}
        self._declined: set[str] = set()
        self._zero_biases: set[str] = set()
        self._tables: dict[str, torch.Tensor] = {}
        """The tensors with a row for each token: embeddings and heads."""
        self._current: str | None = None
        load = model.load_weights

        def load_weights(weights: Weights) -> object:
            if not getattr(model, "secondary_weights", None):  # Those may replace the first.
                weights = _each_once(weights)
            if scheme is not None:
                weights = self._joined(weights, scheme)
            if not config.using_transformers_backend():
                weights = resaved.as_published(model, config.hf_config, weights)
            return self._load(model, load, weights)

        model.load_weights = load_weights

    def settle(self) -> None:
        """Refuses what no rank has used. Every rank of the model must call it."""
        tables, self._tables = self._tables, {}
        short = self._read_in_part()
        unread = {name for name, count in short.items() if not count}
        read = self._shapes.keys() - unread
        known = needless.Needless(self._config, read)
        used_tables = [table for name, table in tables.items() if name in read]
        if self._shapes:
            token_head.require_source(self._config, len(used_tables))
        unused = []
        for name in sorted(unread - self._zero_biases):
            if name in tables and any(self._equal(tables[name], each) for each in used_tables):
                continue
            if name in tables and used_tables and known.is_needed_head(name):
                raise Refusal(
                    f"The checkpoint's {name} differs from the embedding that this model uses as "
                    "its head. Set tie_word_embeddings to false in config.json, or delete the "
                    "tensor if it is stale."
                )
            if name not in self._declined and name not in known:
                unused.append(name)
        self._pages.release()
        if unused:
            more = f" and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
            raise Refusal(
                f"The checkpoint holds {', '.join(unused[:_MOST_NAMED])}{more}, for which this "
                f"model has no place, so its answers would not be the checkpoint's. {_CURE}"
            )
        # Outside the blocks, loaders rightly drop the padding of tables.
        for name in filter(needless.in_block, sorted(short.keys() - unread)):
            raise Refusal(
                f"The checkpoint's {self._describe(name)} is larger than its place in this model, "
                f"which would use only a part of it. {_CURE}"
            )

    def _joined(self, weights: Weights, scheme: Scheme) -> Weights:
        if scheme.method == "GGUF":
            return weights
        if scheme.method in EXPORTED:
            return exported.join(
                weights, scheme.version, self._config.dtype, self._pages.before_read
            )
        return readers.join_quantized(
            weights, scheme, target_of(self._config), self._pages.before_read
        )

    def _load(
        self, model: VllmModel, load: Callable[[Weights], object], weights: Weights
    ) -> object:
        def decline(tensor: torch.Tensor) -> None:
            self._declined.update(self._reads.names_of(tensor))

        try:
            with patches.applied(patches.DECLINED_TENSORS, decline), self._reads:
                loaded = load(self._entered(weights))
        except Refusal:
            raise
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            # vLLM's error for a tensor that it cannot place is bare, or lists the whole model.
            if (culprit := self._culprit(error)) is None:
                raise
            cause = f"{type(error).__name__} {error}".partition("The available")[0]
            raise Refusal(
                f"The checkpoint's {culprit} cannot be loaded into this model "
                f"({textwrap.shorten(cause, 300)}). {_CURE}"
            ) from error
        self._pages.release()
        # A loader may keep a tensor itself, in place of a copy.
        for module in model.modules():
            for value in (vars(module) | module._parameters | module._buffers).values():
                if isinstance(value, torch.Tensor):
                    self._reads.count(value)
        return loaded

    def _entered(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        vocabulary = self._config.get_vocab_size()
        for name, tensor in weights:
            if isinstance(tensor, QuantizedTensor):
                tensor = tensor.named(name)
            if isinstance(tensor, torch.Tensor):
                self._shapes[name] = tensor.shape
                # GPTQ's tools give every layer a bias, which is zero where the model has none.
                if name.endswith("bias") and not tensor.any():
                    self._zero_biases.add(name)
                if (
                    tensor.ndim == 2
                    and 0 < vocabulary <= len(tensor)
                    and not needless.in_block(name)
                ):
                    self._tables[name] = tensor
                self._reads.watch(name, tensor)
                if not isinstance(tensor, QuantizedTensor):
                    self._pages.before_read(tensor)
                self._current = name
            yield name, tensor
            self._current = None
        # Now, before vLLM makes a classifier from the uninitialized rows of a missing head.
        token_head.require_source(self._config, len(self._tables))

    def _culprit(self, error: Exception) -> str | None:
        """The tensor that the model was given last, unless it took them all before it began."""
        if self._current:
            return self._describe(self._current)
        unknown = re.match(r"There is no module or parameter named '(.*?)'", str(error))
        return unknown[1] if unknown else None

    def _read_in_part(self) -> dict[str, int]:
        """The tensors of which all ranks together have read less than the whole, with the count.

        A rank that found its weights in the store names none: they were settled before they were
        stored.
        """
        short = {name: self._reads.counts[name] for name in self._shapes}
        for group in (get_tp_group(), get_pp_group()):
            ranks = [self._incomplete(short)] * group.world_size
            if group.world_size > 1:
                torch.distributed.all_gather_object(ranks, ranks[0], group.cpu_group)
            shared = [name for name in short if all(name in each for each in ranks)]
            short = {name: sum(each[name] for each in ranks) for name in shared}
        return self._incomplete(short)

    def _incomplete(self, counts: dict[str, int]) -> dict[str, int]:
        return {name: n for name, n in counts.items() if n < self._shapes[name].numel()}

    def _equal(self, *tables: torch.Tensor) -> bool:
        values = (
            each.dequantized() if isinstance(each, QuantizedTensor) else each for each in tables
        )
        return torch.equal(*(each.to(self._config.dtype) for each in values))

    def _describe(self, name: str) -> str:
        return f"{name} {list(self._shapes[name])}"


def target_of(config: ModelConfig) -> readers.Target:
    # Only the name tells that vLLM's GPT-2 transposes its matrices as it loads them.
    return readers.Target(
        config.dtype, config.get_hidden_size(), config.hf_config.model_type == "gpt2"
    )


def _each_once(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for name, tensor in weights:
        if name in seen and not needless.is_derived(name):
            raise Refusal(
                f"The checkpoint holds {name} more than once, and it is not clear which to use. "
                "Keep only one set of weight files in its directory."
            )
        seen.add(name)
        yield name, tensor
