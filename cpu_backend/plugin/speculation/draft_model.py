"""Drafts by a small model.

Its KV cache has the block numbers of the target's, so it needs no allocator and shares in prefix
caching. It notes which token each slot was computed for, and catches up wherever that is wrong.
"""

import copy
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model_loader

from cpu_backend.errors import Refusal
from cpu_backend.kernels import pages, sampling
from cpu_backend.plugin import layers
from cpu_backend.plugin.attention import PagedBackend, PagedMetadata
from cpu_backend.plugin.runner import recording
from cpu_backend.plugin.runner.static import Inputs
from cpu_backend.plugin.speculation import costs
from cpu_backend.plugin.speculation.policy import Drafts
from cpu_backend.plugin.stored.programs import StoredPrograms
from cpu_backend.plugin.stored.shelf import Shelf
from cpu_backend.plugin.stored.weights import StoredWeights
from cpu_backend.replay import MIN_TOKENS


class DraftModel:
    def __init__(self, target: VllmConfig, shelf: Shelf, nodes: Collection[int]) -> None:
        config = self._config = _config_of(target)
        self._shelf, self.weights = shelf, StoredWeights(config, shelf, nodes)
        with (
            set_current_vllm_config(config),
            self.weights.loading(lambda: self._model),
            layers.on_our_kernels(config),
        ):
            self._model: Any = get_model_loader(config.load_config).load_model(
                vllm_config=config, model_config=config.model_config
            )
        context = config.compilation_config.static_forward_context
        self._layers = {name: each for name, each in context.items() if hasattr(each, "kv_cache")}
        if any(
            getattr(each, "attn_backend", 0) is not PagedBackend for each in self._layers.values()
        ):
            raise Refusal(
                f"{config.model_config.model} cannot draft: that takes ordinary attention in every "
                "layer. Name another model in --speculative-config, or use the method ngram."
            )

    @torch.inference_mode()
    def warm_up(self, runner: Any) -> None:
        """Make the KV cache, and record the steps."""
        self._batch, self._draw = runner.batch, runner.sampler.draw_at
        tables, self._blocks = runner.block_tables, runner.kv_cache_config.num_blocks
        group = _unwindowed_group(runner)
        self._size = tables.block_sizes[group]
        self._blocks_of = tables.block_tables[group].numpy()
        self._counts = tables.num_blocks[group].numpy()
        self._limit = min(self._config.model_config.max_model_len, runner.max_model_len)
        whole = Inputs.of(runner).copy()
        self._inputs = Inputs(
            *(whole.input_ids, whole.positions, whole.query_starts, whole.seq_lens),
            whole.block_tables[group : group + 1],
            whole.slots[group : group + 1],
        )
        self._allocate()
        self._forward: Callable[[int], Any] = self._step
        self._decode: Callable[[int], Any] = self._logits
        self._most, self._most_logits = runner.max_num_tokens, runner.most_logits
        self._logits(MIN_TOKENS)
        if not self._config.model_config.enforce_eager:
            self._record()
        self._costs = costs.measure(self._decode, self._inputs, min(self._most_logits, self._limit))

    def release_cache(self) -> None:
        pages.release([self._cache])
        self._held.fill(-1)

    def catch_up_seconds(self, seat: int) -> float:
        known = self._batch.known(seat)
        if len(known) >= self._limit:
            return math.inf
        behind = len(known) - self._agreed(seat, known)
        return self._costs(behind) if behind > 2 else 0.0

    def step_seconds(self, requests: int) -> float:
        return self._costs(requests)

    @torch.inference_mode()
    def extend(self, drafts: Drafts) -> dict[int, tuple[int, float]]:
        parts: list[tuple[int, int, Any]] = []
        total = 0
        for seat, so_far in drafts.items():
            known = self._batch.known(seat)
            if len(known) + len(so_far) > min(self._limit, self._counts[seat] * self._size):
                continue
            first = len(known) + len(so_far) - 1 if so_far else self._catch_up(seat, known)
            tokens = so_far[-1:] or known[first:]
            if total + len(tokens) <= self._most_logits:
                parts.append((seat, first, tokens))
                total += len(tokens)
        if not parts:
            return {}
        logits = self._decode(self._fill(parts))
        if total > len(parts):
            logits = logits[self._inputs.query_starts[1 : len(parts) + 1] - 1]
        # With the target's own random numbers, a sampled draft agrees far more often.
        seats = [seat for seat, _, _ in parts]
        drawn = self._draw(logits, seats, [first + len(tokens) for _, first, tokens in parts])
        scores, _ = sampling.score_tokens(logits, torch.tensor(drawn, dtype=torch.int32)[:, None])
        confidences = (math.exp(score / 2) for (score,) in scores.tolist())
        guesses = zip(seats, drawn, confidences, strict=True)
        return {seat: (token, confidence) for seat, token, confidence in guesses if token >= 0}

    def _agreed(self, seat: int, known: Any) -> int:
        """How many leading tokens are in the cache. The last is left for the step that drafts."""
        blocks = self._blocks_of[seat, : self._counts[seat]]
        held = self._held[blocks].reshape(-1)[: len(known) - 1]
        wrong = np.flatnonzero(held != known[: len(held)])
        return int(wrong[0]) if len(wrong) else len(held)

    def _catch_up(self, seat: int, known: Any) -> int:
        """Returns the first token that is left. A wholly accepted draft leaves two."""
        first, last = self._agreed(seat, known), len(known) - 1
        if last - first <= 1:
            return first
        for start in range(first, last, self._most):
            self._forward(self._fill([(seat, start, known[start : min(start + self._most, last)])]))
        return last

    def _fill(self, parts: list[tuple[int, int, Any]]) -> int:
        """Lay out each (seat, first position, tokens), and return the number of tokens."""
        ids, positions, starts, lengths, table, slots = self._arrays
        stop = 0
        for row, (seat, first, tokens) in enumerate(parts):
            start, stop = stop, stop + len(tokens)
            places, blocks = np.arange(first, first + len(tokens)), self._blocks_of[seat]
            ids[start:stop], positions[start:stop] = tokens, places
            slots[start:stop] = blocks[places // self._size] * self._size + places % self._size
            starts[row + 1], lengths[row], table[row] = stop, first + len(tokens), blocks
        self._held.reshape(-1)[slots[:stop]] = ids[:stop]
        return stop

    def _allocate(self) -> None:
        inputs, dtype = self._inputs, self._config.model_config.dtype
        shapes = {
            name: (self._blocks, each.num_kv_heads, self._size, each.head_size + each.head_size_v)
            for name, each in self._layers.items()
        }
        sizes = [math.prod(shape) for shape in shapes.values()]
        self._cache = pages.fresh(sum(sizes) * dtype.itemsize)
        for name, part in zip(shapes, self._cache.view(dtype).split(sizes), strict=True):
            self._layers[name].kv_cache = part.view(shapes[name])
        self._held = np.full((self._blocks, self._size), -1, np.int32)
        paging = (inputs.query_starts, inputs.seq_lens, inputs.block_tables[0], inputs.slots[0])
        self._metadata = dict.fromkeys(self._layers, PagedMetadata(*paging, self._size))
        self._arrays = [each.numpy() for each in (inputs.input_ids, inputs.positions, *paging)]

    def _step(self, tokens: int) -> torch.Tensor:
        ids, positions = self._inputs.input_ids[:tokens], self._inputs.positions[:tokens]
        with set_forward_context(self._metadata, self._config, num_tokens=tokens):
            return self._model(input_ids=ids, positions=positions)

    def _logits(self, tokens: int) -> torch.Tensor:
        return self._model.compute_logits(self._step(tokens))

    def _record(self) -> None:
        key = self.weights.key
        steps: recording.Steps = {"forward": (self._step, self._most)}
        steps["decode"] = (self._logits, self._most_logits)
        stored = StoredPrograms(self._config, self._shelf, key) if key else None
        buffers = self._inputs.tensors()
        if done := recording.record_steps(steps, self._model, buffers, [self._size], stored):
            self._forward, self._decode = done.forward, done.decode or self._logits


def _unwindowed_group(runner: Any) -> int:
    """A sliding window gives its early blocks away, which would spoil drafts, but no more."""
    context = runner.compilation_config.static_forward_context
    firsts = [context[group.layer_names[0]] for group in runner.kv_cache_config.kv_cache_groups]
    return min(range(len(firsts)), key=lambda number: bool(firsts[number].sliding_window))


def _config_of(target: VllmConfig) -> VllmConfig:
    """The target's, around the draft model. A new one would be checked and planned all over."""
    config, speculation = copy.copy(target), target.speculative_config
    config.model_config, config.speculative_config = speculation.draft_model_config, None
    config.load_config = speculation.draft_load_config or target.load_config
    config.quant_config = VllmConfig.get_quantization_config(
        config.model_config, config.load_config
    )
    config.cache_config = copy.copy(target.cache_config)
    config.cache_config.cache_dtype = "auto"
    config.cache_config.sliding_window = config.model_config.get_sliding_window()
    config.compilation_config = copy.copy(target.compilation_config)
    config.compilation_config.static_forward_context = {}
    config.compilation_config.static_all_moe_layers = []
    return config
