"""Loads a model's weights from the store, or from its checkpoint and into the store.

An entry holds each matrix packed, and every other tensor of the state as the loader left it. So
vLLM's steps after loading run alike on both paths.
"""

import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.parameter import BasevLLMParameter

from cpu_backend.host.units import format_bytes
from cpu_backend.kernels.formats import Segment, parse_layout
from cpu_backend.kernels.linear import PackedWeight, requantize
from cpu_backend.plugin.artifacts import keys
from cpu_backend.plugin.artifacts.client import Contents, StoreClient
from cpu_backend.plugin.artifacts.matrices import Matrices, view
from cpu_backend.store import Damaged, Key, Lease, Mapped, Store
from cpu_backend.store.checkpoints import fingerprint

logger = init_logger(f"vllm.{__name__}")

_MOST_WATCHED = 1 << 20  # Larger buffers are tables of positions, which no checkpoint fills.

State = dict[str, BasevLLMParameter]


class WeightArtifacts:
    """The packed weights of one model, from their loading on."""

    def __init__(self, config: VllmConfig, client: StoreClient) -> None:
        self.config, self.client = config, client
        self.key: Key | None = None
        """None if the store is off, or cannot stand in for this loader or model."""
        self.matrices = Matrices({}, {})
        self._lease: Lease | None = None
        self._checkpoint: list[str] = []
        self._unpacked: dict[str, Contents] = {}

    def keep(self, model: torch.nn.Module) -> None:
        """Take over the matrices of a model that is loaded and packed, and store them if new."""
        state: State = model.state_dict(keep_vars=True)
        weights = {_label(name, t): t for name, t in state.items() if hasattr(t, "packed")}
        self.matrices = Matrices(weights, {})
        if self._lease:
            self.matrices.files.update({name: self._lease.names[name] for name in weights})
        elif self.key:
            self._save(self.key)
        self._unpacked = {}
        self.matrices.localize(self.client.memory_nodes)
        if self._lease:
            shared = format_bytes(self.matrices.mapped_bytes)
            logger.info("%s of weights are mapped from %s", shared, self.client.store.folder.path)

    def sleep(self) -> None:
        if not self.matrices.files:
            self._spill()
        self.matrices.release(self.client.store)

    def wake(self) -> bool:
        """Whether the weights are back. If not, they must be loaded again."""
        try:
            self.matrices.restore(self.client.store)
        except Damaged as damage:
            self.client.report_damage(damage)
            return False
        return True

    def discard(self) -> None:
        self.matrices.discard(self.client.store)
        self.close()

    def close(self) -> None:
        if self._lease:
            self._lease.close()
        self._lease, self.matrices = None, Matrices({}, {})

    def load(
        self, model: torch.nn.Module, files: Callable[[], list[str]], read: Callable[[], None]
    ) -> None:
        """Fill the model from the store, or else by `read()`. `files()` lists its checkpoint."""
        if not self.client.enabled or getattr(model, "secondary_weights", None):
            read()
            return
        state = {name: t for name, t in model.state_dict(keep_vars=True).items() if t.numel()}
        self._checkpoint = files()
        self.key = keys.weights_key(self.config, model, self._fingerprint())
        self._lease = self.client.load(self.key)
        labels = {label.split()[0]: label for label in self._lease.names} if self._lease else {}
        if self._lease and not labels.keys() >= state.keys():
            self.close()  # The model dropped a matrix after loading, and would miss it now.
        if self._lease:
            _restore(state, labels, self._lease.names)
            logger.info("Found the weights in the store, so the checkpoint is not read")
            return
        before = _outline(model, state)
        read()
        if _outline(model, state) != before:
            logger.info(
                "This model computes more than its weights as it loads, so it is not stored"
            )
            self.key = None
            return
        for name, tensor in state.items():
            if not hasattr(tensor, "to_be_packed"):
                self._unpacked[_label(name, tensor)] = _bytes(tensor).clone().numpy()

    def quantized_copy(self, originals: list[PackedWeight], bits: int) -> "WeightArtifacts":
        """Of some of these weights, from the store or else into it. Its matrices are in order."""
        copy = WeightArtifacts(self.config, self.client)
        holder = torch.nn.ParameterList(torch.empty(1).expand(each.shape) for each in originals)
        if self.key:
            copy.key = {**self.key, "quantization": f"{bits}-bit drafter"}
            copy._checkpoint, copy._lease = self._checkpoint, self.client.load(copy.key)
        for weight, original in zip(holder.requires_grad_(False), originals, strict=True):
            weight.to_be_packed = True
            if copy._lease is None:
                weight.packed = requantize(original, bits)
        if copy._lease:
            labels = {label.split()[0]: label for label in copy._lease.names}
            _restore(holder.state_dict(keep_vars=True), labels, copy._lease.names)
        copy.keep(holder)
        return copy

    def _fingerprint(self) -> str:
        return fingerprint(self.client.store, self._checkpoint)

    def _save(self, key: Key) -> None:
        try:
            unchanged = self._fingerprint() == key["checkpoint"]
        except OSError:
            unchanged = False
        if not unchanged:
            self.key = None
            return

        def adopt(name: str, file: Mapped) -> None:
            if name in self.matrices.weights:
                self.matrices.adopt(name, file)

        self._lease = self.client.save(key, self.matrices.contents() | self._unpacked, adopt)
        if self._lease is None:
            self.matrices.detach()

    def _spill(self) -> None:
        """Put weights that are not in the store into nameless files, to wake from."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                store = Store(Path(folder), sys.maxsize, self.client.store.cpus)
                lease = store.save({}, self.matrices.contents())
                store.in_parallel(Mapped.evict, set(lease.names.values()))
                lease.close()
            self.matrices.files.update(lease.names)
        except OSError as error:
            logger.warning("The weights stay in memory, for want of a place on disk: %s", error)


def _label(name: str, tensor: torch.Tensor) -> str:
    if packed := getattr(tensor, "packed", None):
        return f"{name} {packed.layout}{list(packed.shape)}"
    return f"{name} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _restore(state: State, labels: dict[str, str], files: Mapping[str, Mapped]) -> None:
    made: dict[tuple[Mapped, tuple[Segment, ...], torch.Size], PackedWeight] = {}
    for number, (name, tensor) in enumerate(state.items()):
        file = files[labels[name]]
        data = view(file)
        if not hasattr(tensor, "to_be_packed"):
            tensor.data.copy_(data.view(tensor.dtype).view(tensor.shape))
        elif tensor.numel():  # Not yet done under another name.
            layout = parse_layout(labels[name].split()[1].partition("[")[0], tensor.shape[-2])
            packed = PackedWeight.of(data, layout, tensor.shape)
            tensor.packed = made.setdefault((file, layout, tensor.shape), packed)
            # vLLM would tie a head to an embedding that is empty in the same way.
            tensor.data = torch.empty(0, number, dtype=tensor.dtype)


def _outline(model: torch.nn.Module, state: State) -> dict[tuple[str, str], object]:
    """What the model holds besides the values in `state`, which are all that a warm start sets."""
    stored = set(map(id, state.values()))

    def describe(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        if hasattr(value, "to_be_packed"):
            return id(value)
        watched = id(value) not in stored and value.is_cpu and 0 < value.nbytes <= _MOST_WATCHED
        return id(value), value.shape, value.dtype, watched and _bytes(value).numpy().tobytes()

    return {
        (path, name): describe(value)
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
        if isinstance(value, torch.Tensor | float)
    }
