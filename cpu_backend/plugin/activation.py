"""Whether this process runs on cpu-backend."""

import importlib.metadata
from collections.abc import Callable, Iterator

from cpu_backend.errors import Refusal
from cpu_backend.host import settings

PLATFORM = "cpu_backend.plugin.platform.CPUBackendPlatform"


def wanted() -> bool:
    """On where no other platform finds a device, unless CPU_BACKEND decides."""
    try:
        forced = settings.activation()
    except Refusal:
        forced = None  # vLLM swallows what a platform plugin raises, so confirm() reports it.
    if forced is not None:
        return forced
    return not any(_finds_device(probe) for probe in _other_platforms())


def confirm() -> bool:
    """Whether vLLM chose our platform. Refuses a set-up in which it could not have."""
    from vllm import envs
    from vllm.platforms import current_platform

    forced = settings.activation()
    if envs.VLLM_TARGET_DEVICE == "cpu" and forced is not False:
        has_cpu_kernels = "cpu" in importlib.metadata.version("vllm")
        if forced or not has_cpu_kernels:
            raise Refusal(
                "VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins, cpu-backend included, "
                "and use a CPU platform that only vLLM's own CPU build can run. Unset "
                f"VLLM_TARGET_DEVICE; {settings.ACTIVATION}=1 selects cpu-backend on any host."
            )
    chosen = type(current_platform)
    return f"{chosen.__module__}.{chosen.__name__}" == PLATFORM


def _other_platforms() -> Iterator[Callable[[], str | None]]:
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP

    yield from (probe for name, probe in builtin_platform_plugins.items() if name != "cpu")
    allowed = envs.VLLM_PLUGINS
    for entry in importlib.metadata.entry_points(group=PLATFORM_PLUGINS_GROUP):
        if entry.module != "cpu_backend" and (allowed is None or entry.name in allowed):
            yield lambda entry=entry: entry.load()()  # type: ignore[misc]


def _finds_device(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM, too, takes a probe that fails for a platform that is absent.
        return False
