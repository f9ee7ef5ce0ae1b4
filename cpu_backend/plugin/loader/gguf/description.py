"""The folder that stands for a GGUF model: its config and tokenizer, as vLLM expects them."""

import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.plugin.loader.gguf.location import Location
from cpu_backend.plugin.quantization import scheme
from cpu_backend.store.folder import Folder

if TYPE_CHECKING:
    from cpu_backend.plugin.loader.gguf.reader import Model

TOKENIZER = "tokenizer"
"""A folder of its own. Beside the configs of some models, transformers would rebuild it its way."""
_MOST_KEPT = 32
_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def folder_for(location: Location, with_tokenizer: bool) -> str:
    """It is kept, because a large vocabulary takes seconds."""
    name = _name(location, with_tokenizer)
    for parent in (_kept_folders(), Path(_temporary_folders().name)):
        if parent and (parent / name).is_dir():
            with suppress(OSError):
                os.utime(parent / name)
            return str(parent / name)
    with location.opened() as model:
        try:
            files = describe(model, with_tokenizer)
        except Refusal:
            raise
        except (
            ArithmeticError,
            LookupError,
            RuntimeError,
            StopIteration,
            TypeError,
            ValueError,
        ) as error:
            raise Refusal(
                f"The keys and tensors of {model.name} do not fit its architecture "
                f"({error!r:.200}). Download or convert it again."
            ) from error
    if kept := _kept_folders():
        with suppress(OSError):
            return _write(kept / name, files)
    return _write(Path(_temporary_folders().name, name), files)


def describe(model: "Model", with_tokenizer: bool) -> dict[str, str]:
    """The text of each file. Refuses all that the header shows cannot run."""
    from cpu_backend.plugin.loader.gguf import families, weights
    from cpu_backend.plugin.loader.gguf.tokenizer import Vocabulary

    family = families.family_of(model)
    config, vocabulary = families.config_of(model, family), Vocabulary(model)
    weights.require_placeable(model, family, config)
    config["quantization_config"] = {
        "quant_method": scheme.GGUF,
        "packed_bits": weights.packed_bits(model),
    }
    config |= {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "eos")}
    config.setdefault("pad_token_id", None)
    stated = {name: model.get(f"general.sampling.{key}", None) for key, name in _SAMPLING.items()}
    generation = {name: value for name, value in stated.items() if value is not None}
    generation |= {"do_sample": True, "eos_token_id": vocabulary.stop_ids() or None}
    files: dict[str, object] = {"config.json": config, "generation_config.json": generation}
    if pooling := model.get(".pooling_type", 0):
        if pooling not in _POOLING:
            raise Refusal(
                f"{model.name} is a reranker. Use the checkpoint that it was converted from."
            )
        files["Pooling/config.json"] = {"pooling_mode": _POOLING[pooling]}
        files["modules.json"] = [
            {"path": name, "type": f"sentence_transformers.models.{name}"}
            for name in ("Pooling", "Normalize")
        ]
    texts = {name: json.dumps(value, indent=1) for name, value in files.items()}
    if with_tokenizer:
        own = vocabulary.files() | {"config.json": '{"model_type": "llama"}'}
        texts |= {f"{TOKENIZER}/{name}": text for name, text in own.items()}
    return texts


def _name(location: Location, with_tokenizer: bool) -> str:
    """Changes with the files, and with all that turns them into a description."""
    statuses = [] if location.repository else map(os.stat, location.parts)
    identity = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    versions = [importlib.metadata.version(name) for name in ("gguf", "tokenizers")]
    key = repr((str(location), identity, with_tokenizer, code, versions))
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _kept_folders() -> Path | None:
    """None if the store is off, or cannot be trusted."""
    store = Folder(settings.cache_dir())
    with suppress(OSError):
        if settings.cache_size():
            if not store.exists():
                store.create()
            return store.descriptions
    return None


@cache
def _temporary_folders() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cpu-backend-")


def _write(target: Path, files: dict[str, str]) -> str:
    target.parent.mkdir(exist_ok=True)
    by_use = sorted(target.parent.iterdir(), key=os.path.getmtime, reverse=True)
    for old in by_use[_MOST_KEPT - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
        for name, text in files.items():
            (path := Path(drafts, target.name, name)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        try:
            Path(drafts, target.name).rename(target)
        except OSError:
            if not target.is_dir():  # Otherwise another process was first.
                raise
    return str(target)
