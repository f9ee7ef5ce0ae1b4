"""Fills a model from its shards, if they are one whole save for this model and these ranks."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import ShardedStateLoader

from cpu_backend.errors import Refusal
from cpu_backend.plugin.distributed.agreement import on_all_ranks
from cpu_backend.plugin.loader.shards import parts
from cpu_backend.plugin.loader.shards.folder import current_files
from cpu_backend.plugin.loader.shards.parts import Label, Pattern

_SAVE_AGAIN = "Save the shards again."
_MISFIT = (
    "The shards are for another model or another number of ranks. Start with the config.json and "
    "the parallel sizes that they were saved with, or save them again."
)


class ShardLoader(ShardedStateLoader):
    """vLLM's own takes whatever files match, and pads a tensor that is too small."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        name = model_config.model_weights or model_config.model
        load_shards(model, Path(self._prepare_weights(name, model_config.revision)), self.pattern)


def load_shards(model: torch.nn.Module, folder: Path, text: str | None) -> None:
    """All ranks call this together."""
    labels: dict[Path, Label | None] = {}

    def survey() -> set[str | None]:
        labels.update(_own_parts(folder, Pattern(text)))
        return {label.save if label else None for label in labels.values()}

    if len(set.union(*on_all_ranks(survey))) > 1:
        raise _mixture(folder)
    on_all_ranks(lambda: _fill(model, folder, labels))


def _own_parts(folder: Path, pattern: Pattern) -> dict[Path, Label | None]:
    files, counts = current_files(folder, pattern), parts.rank_counts()
    labels = {name: _label(file) for name, file in files.items()}
    if len({label.save if label else None for label in labels.values()}) > 1:
        raise _mixture(folder)
    own: dict[int, str] = {}
    for name, label in labels.items():
        rank, part = pattern.place(name)
        if label and label.ranks != counts:
            raise Refusal(
                f"The shards in {folder} were saved by another number of ranks. Start with "
                f"--tensor-parallel-size {label.ranks[0]} --pipeline-parallel-size "
                f"{label.ranks[1]}, or save them again."
            )
        if label and (label.rank, label.part) != (rank, part):
            raise Refusal(f"{files[name]} was saved under another name. {_SAVE_AGAIN}")
        if any(index >= count for index, count in zip(rank, counts, strict=True)):
            raise Refusal(f"{files[name]} is for a rank that this engine lacks. {_MISFIT}")
        if rank == parts.own_rank():
            own[part] = name
    if not own:
        raise Refusal(
            f"{folder} has no {pattern.name(0)}. Check that it holds shards, and start with the "
            "parallel sizes and the pattern that they were saved with."
        )
    label = labels[own[min(own)]]
    if missing := set(range(label.parts if label else max(own))) - own.keys():
        raise Refusal(f"{folder} lacks {pattern.name(min(missing))}. {_SAVE_AGAIN}")
    return {files[name]: labels[name] for name in own.values()}


def _label(file: Path) -> Label | None:
    try:
        return Label.of(file, parts.metadata_of(file))
    except (SafetensorError, OSError) as error:
        raise Refusal(f"{file} is cut short or damaged ({error}). {_SAVE_AGAIN}") from error


def _fill(model: torch.nn.Module, folder: Path, labels: dict[Path, Label | None]) -> None:
    state = model.state_dict(keep_vars=True)
    filled: dict[int, str] = {}  # By the tensor's identity, since a tied one has two names.
    for file, label in labels.items():
        with safe_open(file, framework="pt") as opened:
            names = opened.keys()
            if label and label.checksums.keys() != set(names):
                raise _damaged(file)
            for saved_name in names:
                tensor, name = opened.get_tensor(saved_name), parts.plain_name(saved_name)
                if name not in state:
                    raise Refusal(f"{file} holds {name}, which this rank's model lacks. {_MISFIT}")
                target = state[name]
                if label and parts.checksum(tensor) != label.checksums[saved_name]:
                    raise _damaged(file)
                if not label and hasattr(target, "to_be_packed") and not tensor.any():
                    raise Refusal(
                        f"{name} in {file} is all zeros, as after a save from a sleeping engine. "
                        f"{_SAVE_AGAIN}"
                    )
                if tensor.shape != target.shape:
                    raise Refusal(
                        f"{name} is {list(tensor.shape)} in {file}, and {list(target.shape)} on "
                        f"this rank. {_MISFIT}"
                    )
                if filled.get(id(target)) == name:
                    raise _mixture(folder)
                if id(target) in filled and not torch.equal(target, tensor.to(target.dtype)):
                    raise Refusal(
                        f"{name} and {filled[id(target)]} differ in {folder}, and this model ties "
                        "them. Set tie_word_embeddings to false in its config.json."
                    )
                target.data.copy_(tensor)
                filled[id(target)] = name
    needed = ShardedStateLoader._filter_subtensors(state)
    if missing := [name for name, tensor in needed.items() if id(tensor) not in filled]:
        raise Refusal(
            f"The shards in {folder} lack {missing[0]}, so they are incomplete or for another "
            f"model. {_SAVE_AGAIN}"
        )


def _mixture(folder: Path) -> Refusal:
    return Refusal(
        f"{folder} holds parts of more than one save, which make no model. {_SAVE_AGAIN}"
    )


def _damaged(file: Path) -> Refusal:
    return Refusal(f"{file} is damaged: its checksums do not match. {_SAVE_AGAIN}")
