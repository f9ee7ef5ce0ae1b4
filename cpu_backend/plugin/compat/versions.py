"""The supported vLLM release. This imports no vLLM, so a wrong one cannot break it."""

import importlib.metadata

from cpu_backend.errors import Refusal
from cpu_backend.host import settings

SUPPORTED_VLLM = "0.36"


def require_supported_vllm() -> None:
    version = importlib.metadata.version("vllm")
    if not version.startswith(f"{SUPPORTED_VLLM}."):
        raise Refusal(
            f"vLLM {version} is installed, but cpu-backend builds on interfaces that change with "
            f"each release and supports only {SUPPORTED_VLLM}. Run "
            f"`pip install 'vllm=={SUPPORTED_VLLM}.*'`, or turn the plugin off with "
            f"{settings.ACTIVATION}=0."
        )
