"""What is installed, and the supported vLLM release. A wrong vLLM cannot break this module."""

import importlib.metadata

from cpu_backend.errors import Refusal
from cpu_backend.host import settings

SUPPORTED_VLLM = "0.36"


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require_installed() -> None:
    for package in ("vllm", "cpu-backend"):
        if version_of(package) is None:
            raise Refusal(
                f"The package {package} is not installed in this Python. In a clone of "
                "cpu-backend, run scripts/install.py."
            )


def require_supported_vllm() -> None:
    version = version_of("vllm")
    if version and not version.startswith(f"{SUPPORTED_VLLM}."):
        raise Refusal(
            f"vLLM {version} is installed, but cpu-backend builds on interfaces that change with "
            f"each release and supports only {SUPPORTED_VLLM}. Run "
            f"`pip install 'vllm=={SUPPORTED_VLLM}.*'`, or turn the plugin off with "
            f"{settings.ACTIVATION}=0."
        )
