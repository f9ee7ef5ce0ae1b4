"""What `cpu-backend export` does: a folder with a quantized model, written whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from cpu_backend.errors import Refusal
from cpu_backend.plugin import command
from cpu_backend.plugin.quantization.scheme import EXPORT_VERSION

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

Tensors = dict[str, torch.Tensor]

_SHARD_BYTES = 2 << 30
_TEXT_ENDINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".md")
# These describe the source's weights.
_LEFT_OUT = ("params.json", "trainer_state.json")


def export(
    model: str, folder: Path, quantization: str, trust_remote_code: bool, revision: str | None
) -> int:
    """Returns the bytes of the weights."""
    with command.starting(model):
        from vllm import EngineArgs

        options = {
            "revision": revision,
            "trust_remote_code": trust_remote_code,
            "config_format": "hf",
        }
        # No request is served, so the plan needs room for hardly more than the weights.
        config = EngineArgs(
            model,
            quantization=quantization,
            load_format="auto",
            max_model_len=-1,
            max_num_seqs=1,
            **options,
        ).create_engine_config()
    _require_unquantized(config.model_config)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as drafts:
            (draft := Path(drafts, "model")).mkdir()
            _copy_description(config.model_config, draft)
            with command.output_on_stderr():
                size = _write_shards(_quantized_tensors(config), draft)
            for path in (*draft.rglob("*"), draft):
                _sync(path)
            draft.rename(folder)
        _sync(folder.parent)
    except (OSError, SafetensorError) as error:
        raise Refusal(
            f"{folder} was not written: {error}. Mend that, or name another folder."
        ) from error
    return size


def _require_unquantized(config: "ModelConfig") -> None:
    from cpu_backend.plugin.quantization import methods

    if (scheme := methods.checkpoint_scheme(config)) and scheme.bits < 16:
        raise Refusal(
            f"{config.model} is an export already. Copy the folder, or export its source."
        )


def _quantized_tensors(config: "VllmConfig") -> Iterator[Tensors]:
    from vllm.config import set_current_vllm_config

    from cpu_backend.kernels import team
    from cpu_backend.plugin.artifacts.client import StoreClient
    from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
    from cpu_backend.plugin.config import meta_device
    from cpu_backend.plugin.loader.export import ExportLoader

    team.configure([0] * torch.get_num_threads())
    meta_device.pose_as_rank(config.parallel_config, 0)
    ExportLoader.client = StoreClient(os.sched_getaffinity(0), ())
    ExportLoader.client.store.cap = 0
    loader = ExportLoader(config.load_config)
    with cuda_stubs(), set_current_vllm_config(config), torch.no_grad():
        loader.load_model(config, config.model_config)
        yield from loader.tensors()


def _copy_description(config: "ModelConfig", draft: Path) -> None:
    """The config, tokenizer, templates and licence, and a sentence embedder's own modules."""
    from vllm.transformers_utils import repo_utils

    source, revision = config.model, config.revision
    if config.tokenizer != source:  # As for a GGUF file.
        shutil.copytree(config.tokenizer, draft, dirs_exist_ok=True)
    listed = repo_utils.get_hf_file_to_dict("modules.json", source, revision) or []
    folders = {"additional_chat_templates", *(module["path"] for module in listed)}
    for name in map(PurePosixPath, repo_utils.list_repo_files(source, revision=revision)):
        is_text = name.suffix in _TEXT_ENDINGS or name.name.upper().startswith(
            ("LICENSE", "NOTICE")
        )
        is_wanted = is_text and name.name not in _LEFT_OUT and not name.name.endswith(".index.json")
        if (
            is_wanted
            if len(name.parts) == 1
            else name.parts[0] in folders and ".." not in name.parts
        ):
            path = Path(source, name)
            if not path.exists():
                path = repo_utils.hf_api().hf_hub_download(source, str(name), revision=revision)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, draft / name)
    settings = json.loads((draft / "config.json").read_bytes())
    settings.pop("transformers_weights", None)
    settings["quantization_config"] = {
        "quant_method": config.quantization,
        "format_version": EXPORT_VERSION,
    }
    (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _write_shards(groups: Iterable[Tensors], draft: Path) -> int:
    places: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(groups), 1):
        name = f"model-{number:05}.safetensors"
        save_file(shard, draft / name, metadata={"format": "pt"})
        shutil.copymode(draft / "config.json", draft / name)  # The library makes it private.
        places |= dict.fromkeys(shard, name)
        total += sum(each.nbytes for each in shard.values())
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return total


def _shards(groups: Iterable[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for group in groups:
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard |= group
        size += sum(each.nbytes for each in group.values())
    yield shard


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
