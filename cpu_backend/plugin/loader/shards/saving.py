"""Saves each rank's weights as the loader left them, unpacking one part at a time."""

import math
import secrets
from contextlib import closing, suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from vllm.config import VllmConfig
from vllm.model_executor.parameter import BasevLLMParameter

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.loader.shards import parts
from cpu_backend.plugin.loader.shards.folder import Draft, sync
from cpu_backend.plugin.loader.shards.parts import Label, Pattern

_CHECKPOINTS = (
    "consolidated.safetensors",
    "model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def save_shards(
    model: torch.nn.Module, config: VllmConfig, path: str, text: str | None, max_size: int | None
) -> None:
    """All ranks call this together. Nothing is replaced until every one has written all it has."""
    folder, state = Path(path).expanduser(), _state(model)
    groups = _split(state, max_size)

    def check() -> str:
        _require_unquantized(state)
        pattern = Pattern(text)
        if len(groups) > 1 and not pattern.numbers_parts:
            raise Refusal(f"The pattern {text} gives all parts one name. Put {{part}} into it.")
        _require_no_checkpoint(folder, config)
        _require_replaceable(folder, pattern)
        return secrets.token_hex(8)

    def write() -> None:
        for part, names in enumerate(groups):
            tensors = {name: _values(state[name]) for name in names}
            checksums = {name: parts.checksum(tensor) for name, tensor in tensors.items()}
            label = Label(save, parts.rank_counts(), parts.own_rank(), part, len(groups), checksums)
            file = draft.file(pattern.name(part))
            save_file(tensors, file, label.metadata())
            file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors ignores the umask.
            sync([file])

    save = on_all_ranks(check)[0]
    pattern = Pattern(text)
    with closing(Draft(folder, save)) as draft:
        try:
            on_all_ranks(draft.open)
            on_all_ranks(write)
            on_all_ranks(lambda: draft.commit(pattern))
        except Exception:
            on_all_ranks(draft.close)  # The caller hears of a failure from the first rank to raise.
            raise


def _state(model: torch.nn.Module) -> dict[str, BasevLLMParameter]:
    """A tied tensor goes by the name that sorts first, as vLLM's own loader expects."""
    state: dict[int, tuple[str, BasevLLMParameter]] = {}
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if hasattr(tensor, "packed") or tensor.numel():
            state.setdefault(id(tensor), (parts.plain_name(name), tensor))
    return dict(state.values())


def _values(tensor: BasevLLMParameter) -> torch.Tensor:
    if hasattr(tensor, "packed"):
        return linear.unpack(tensor.packed, tensor.dtype)
    # safetensors refuses tensors that share memory.
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _split(state: dict[str, BasevLLMParameter], max_size: int | None) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    total = 0
    for name, tensor in state.items():
        size = math.prod(getattr(tensor, "packed", tensor).shape) * tensor.itemsize
        if max_size is not None and groups[-1] and total + size > max_size:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += size
    return groups


def _require_unquantized(state: dict[str, BasevLLMParameter]) -> None:
    if any(hasattr(each, "packed") and each.packed.is_quantized for each in state.values()):
        raise Refusal(
            "Quantized weights have no checkpoint form. Save the shards without --quantization; a "
            "quantized model starts fast from the store anyway."
        )


def _require_no_checkpoint(folder: Path, config: VllmConfig) -> None:
    """Where no index lists a checkpoint's files, vLLM would read the shards as more of them."""
    is_own = Path(config.model_config.model).resolve() == folder.resolve()
    is_ordinary = is_own and config.load_config.load_format != "sharded_state"
    is_ordinary |= any((folder / name).exists() for name in _CHECKPOINTS)
    if is_ordinary and not (folder / "model.safetensors.index.json").exists():
        raise Refusal(
            f"{folder} holds a checkpoint, which would no longer load with shards beside it. Save "
            "them to a folder of their own."
        )


def _require_replaceable(folder: Path, pattern: Pattern) -> None:
    for file in pattern.files(folder).values():
        metadata: dict[str, str] = {}
        if file.is_file():
            with suppress(SafetensorError):  # A killed save of an earlier release leaves such.
                metadata = parts.metadata_of(file)
        # Earlier releases wrote no metadata, where transformers always writes some.
        is_unlabelled_part = file.is_file() and not metadata and pattern.numbers_parts
        if not is_unlabelled_part and Label.of(file, metadata) is None:
            raise Refusal(
                f"{file} is not a shard, and a save with the pattern {pattern.text} would replace "
                "it. Choose another folder or pattern."
            )
