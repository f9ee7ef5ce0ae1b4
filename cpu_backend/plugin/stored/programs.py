"""Recorded steps in the store. Recording takes seconds, since every op passes through Python."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl

from cpu_backend.kernels.linear import PackedWeight
from cpu_backend.plugin.stored import keys
from cpu_backend.plugin.stored.shelf import Shelf
from cpu_backend.replay import Program, archive
from cpu_backend.store import Key

logger = init_logger(f"vllm.{__name__}")

Programs = dict[str, Program]


class StoredPrograms:
    """For the model whose weights have the key `weights`."""

    def __init__(self, config: VllmConfig, shelf: Shelf, weights: Key) -> None:
        self._config, self._shelf, self._weights = config, shelf, weights

    def recall_or(
        self,
        record: Callable[[], Programs],
        step: Callable[[], object],
        model: torch.nn.Module,
        buffers: Mapping[str, torch.Tensor],
        limits: object,
        agree: Callable[[bool], bool],
    ) -> Programs:
        """`step` runs all that the programs would, on the model and the runner's `buffers`.

        `limits` is whatever else they depend on, as JSON values. `agree(found)` says whether
        every rank has found its programs.
        """
        traced = keys.files_run_by(step)
        shapes = {name: tensor.shape for name, tensor in buffers.items()}
        key = keys.program_key(self._config, self._weights, traced, [shapes, limits])
        tensors = {**buffers, **dict(_tensors_in(model, "model", set()))}
        try:
            programs = self._recall(key, tensors)
        except archive.Unportable as reason:
            logger.info("The stored steps do not fit this model: %s", reason)
            programs = {}
        if agree(bool(programs)):
            logger.info("Found the recorded steps in the store")
            return programs
        programs = record()
        try:
            self._keep(key, programs, tensors)
        except archive.Unportable as reason:
            logger.info("The step will be recorded at every start, because %s", reason)
        return programs

    def _recall(self, key: Key, tensors: archive.Tensors) -> Programs:
        lease = self._shelf.load(key)
        if lease is None:
            return {}
        lease.close()
        stored = {name: json.loads(bytes(file.buffer)) for name, file in lease.names.items()}
        return {
            name: Program(archive.restore(each["graph"], tensors), each["max_tokens"])
            for name, each in stored.items()
        }

    def _keep(self, key: Key, programs: Programs, tensors: archive.Tensors) -> None:
        contents = {
            name: json.dumps(
                {"graph": archive.export(each.graph, tensors), "max_tokens": each.max_tokens}
            ).encode()
            for name, each in programs.items()
        }
        if lease := self._shelf.save(key, contents):
            lease.close()


def _tensors_in(holder: Any, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor of a model under its first path, which is the same in every process."""
    members: Any
    if isinstance(holder, torch.nn.Module | torch.Tensor | AttentionImpl | PackedWeight):
        members = vars(holder).items()
    elif isinstance(holder, dict):
        members = holder.items()
    elif isinstance(holder, list | tuple | partial):
        members = enumerate(holder.args if isinstance(holder, partial) else holder)
    else:
        return
    if id(holder) in seen:
        return
    seen.add(id(holder))
    if isinstance(holder, torch.Tensor) and holder.is_cpu and holder.numel():
        yield path, holder
    for name, member in members:
        yield from _tensors_in(member, f"{path}.{name}", seen)
