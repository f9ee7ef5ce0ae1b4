"""The supported vLLM release, and every patch that we apply to it.

Each patch says why no hook serves, and has a test under tests/plugin that fails once it is
needless. vLLM is imported late, so that a wrong version is refused before it can break an import.
"""

import functools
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


@functools.cache
def install() -> None:
    """Apply the patches that last as long as the process."""
    from cpu_backend.plugin.compat import engine, loading, ranks, requests

    for patches in (engine, loading, ranks, requests):
        patches.install()
