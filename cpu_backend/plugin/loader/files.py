"""Chooses the weight files of a folder as transformers does.

vLLM takes whatever matches a pattern, and prefers an index to `model.safetensors`. So what an
earlier save has left in the folder would be served in place of the model.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from cpu_backend.errors import Refusal

SINGLE_FILE = "model.safetensors"
_INDEX = ".index.json"
_SAFETENSORS = (SINGLE_FILE, SINGLE_FILE + _INDEX)
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin" + _INDEX)
LOAD_FORMATS = {
    "auto": _SAFETENSORS + _PICKLES,
    "hf": _SAFETENSORS + _PICKLES,
    "safetensors": _SAFETENSORS,
}
"""The files that stand for a checkpoint under each --load-format, in order of preference."""
_SAMPLE = 64


def choose(folder: Path, load_format: str, hf_config: transformers.PreTrainedConfig) -> list[Path]:
    """Empty if the folder's layout is not one of transformers', and the choice is vLLM's."""
    stated = getattr(hf_config, "transformers_weights", None)
    if stated and stated.removesuffix(_INDEX).endswith(".safetensors"):
        return _listed_by(_inside(folder, stated))
    files = standard_files(folder, load_format)
    consolidated = sorted(folder.glob("consolidated*.safetensors"))
    if consolidated and load_format == "auto" and (folder / "params.json").is_file():
        # vLLM has configured the model from Mistral's own files, so it must read those.
        _require_same_model(files, consolidated)
        return []
    others = set(folder.glob("*.safetensors")) - {*files, *consolidated}
    if others and [file.name for file in files] == [SINGLE_FILE] and not _is_known(hf_config):
        # A model with code of its own may keep a head in a second file.
        names = tensor_names(files)
        files += sorted(file for file in others if names.isdisjoint(tensor_names([file])))
    return files


def standard_files(folder: Path, load_format: str = "auto") -> list[Path]:
    first = next(filter(Path.is_file, map(folder.joinpath, LOAD_FORMATS[load_format])), None)
    if first is None:
        return []
    # Quantizers add files to model.safetensors, and write an index that lists them all.
    index = first.with_name(first.name + _INDEX)
    if index.is_file() and first in _shards(index):
        return _listed_by(index)
    return _listed_by(first)


def tensor_names(files: list[Path]) -> set[str]:
    names: set[str] = set()
    for file in files:
        with safe_open(file, "pt") as tensors:
            names.update(tensors.keys())
    return names


def _is_known(hf_config: transformers.PreTrainedConfig) -> bool:
    return not set(hf_config.architectures or ()).isdisjoint(dir(transformers))


def _listed_by(file: Path) -> list[Path]:
    files = _shards(file) if file.name.endswith(_INDEX) and file.is_file() else [file]
    if missing := [each.name for each in files if not each.is_file()]:
        raise Refusal(
            f"The checkpoint in {file.parent} lacks {', '.join(missing)}. Download or export it "
            "again."
        )
    return files


def _shards(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [_inside(index.parent, name) for name in sorted(names)]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            f"{index} is not an index of weight files ({error!r}). Download or export the "
            "checkpoint again."
        ) from error


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise Refusal(
            f"The checkpoint in {folder} names the weight file {name}, which lies outside it. Move "
            "the file into the folder, and correct its name."
        )
    return folder / name


def _require_same_model(files: list[Path], consolidated: list[Path]) -> None:
    """The two layouts differ in names and in the order of rows, but not in any first row."""
    if not files or files[0].suffix != ".safetensors":
        return
    known: dict[object, list[torch.Tensor]] = {}
    for _, kind, sample in _samples(consolidated):
        known.setdefault(kind, []).append(sample)
    for name, kind, sample in _samples(files):
        # One of the two may have been saved in another precision.
        alike = (torch.allclose(sample, each, 2**-7, 1e-7) for each in known.get(kind, ()))
        if kind in known and not any(alike):
            raise Refusal(
                f"{files[0].parent} holds two different models: {name} of {files[0].name} is not "
                f"in {consolidated[0].name}. Delete the older one, or choose with --load-format "
                "and --config-format, both hf or both mistral."
            )


def _samples(files: list[Path]) -> Iterator[tuple[str, object, torch.Tensor]]:
    """The name, the shape and the first values of each unquantized matrix."""
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                matrix = tensors.get_slice(name)
                shape = tuple(matrix.get_shape())
                plain = matrix.get_dtype() in ("F32", "F16", "BF16") and name.endswith(".weight")
                if plain and len(shape) == 2 and all(shape):
                    yield name, shape, matrix[0][:_SAMPLE].float()


def missing(name: str) -> Refusal:
    return Refusal(
        f"The checkpoint lacks all or part of {name}, so the model would give nonsense. Check that "
        "it is complete and belongs to its config.json."
    )
