"""Recorded steps in the store. Recording takes seconds, since every op passes through Python."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl

from cpu_backend.kernels.linear import PackedWeight
from cpu_backend.plugin.artifacts import keys
from cpu_backend.plugin.artifacts.client import Contents, StoreClient
from cpu_backend.plugin.artifacts.weights import WeightArtifacts
from cpu_backend.plugin.distributed import shm
from cpu_backend.replay import Program, archive
from cpu_backend.store import Key

logger = init_logger(f"vllm.{__name__}")

Programs = dict[str, Program]


class GraphArtifacts:
    """The recordings of the model whose weights have the key `weights`."""

    def __init__(self, config: VllmConfig, client: StoreClient, weights: Key) -> None:
        self._config, self._client, self._weights = config, client, weights

    @classmethod
    def beside(cls, weights: WeightArtifacts) -> "GraphArtifacts | None":
        """None if the weights themselves cannot be stored."""
        return cls(weights.config, weights.client, weights.key) if weights.key else None

    def recall_or_record(
        self,
        record: Callable[[], Programs],
        step: Callable[[], object],
        model: torch.nn.Module,
        buffers: Mapping[str, torch.Tensor],
        limits: object,
    ) -> Programs:
        """`step` runs all that the programs would, on the model and the runner's `buffers`.

        `limits` is whatever else they depend on, as JSON values.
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
        if _all_ranks_agree(bool(programs)):
            logger.info("Found the recorded steps in the store")
            return programs
        programs = record()
        try:
            if programs:
                self._keep(key, programs, tensors)
        except archive.Unportable as reason:
            logger.info("The step will be recorded at every start, because %s", reason)
        return programs

    def _recall(self, key: Key, tensors: archive.Tensors) -> Programs:
        lease = self._client.load(key)
        if lease is None:
            return {}
        lease.close()
        stored = {name: json.loads(bytes(file.buffer)) for name, file in lease.names.items()}
        return {
            name: Program(archive.restore(each["graph"], tensors), each["max_tokens"])
            for name, each in stored.items()
        }

    def _keep(self, key: Key, programs: Programs, tensors: archive.Tensors) -> None:
        contents: dict[str, Contents] = {
            name: json.dumps(
                {"graph": archive.export(each.graph, tensors), "max_tokens": each.max_tokens}
            ).encode()
            for name, each in programs.items()
        }
        if lease := self._client.save(key, contents):
            lease.close()


def _all_ranks_agree(found: bool) -> bool:
    """Recording runs collectives, so the ranks of a layer must all record, or none."""
    group = get_tp_group()
    return found if group.world_size == 1 else all(shm.from_everyone(found, group.cpu_group))


def _tensors_in(holder: object, path: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor of a model under its first path, which is the same in every process."""
    members: Iterable[tuple[object, object]]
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
