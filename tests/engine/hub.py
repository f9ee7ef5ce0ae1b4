"""Downloads the published models that the tests use."""

from functools import cache
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

_ENDINGS = (".json", ".txt", ".safetensors", ".jinja")


@cache
def download(model: str) -> None:
    """File by file, at the commit that vLLM pins. Some mirrors list only a branch's files."""
    if Path(model).exists() or model.startswith(("/", ".", "-")) or "gguf" in model.lower():
        return
    commit = HfApi().model_info(model).sha
    for name in HfApi().list_repo_files(model):
        if name.endswith(_ENDINGS) and not name.startswith(("onnx/", "openvino/")):
            hf_hub_download(model, name, revision=commit)
