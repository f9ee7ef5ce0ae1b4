"""What one process learns or decides, and the workers must know. It travels in vLLM's config."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig

if TYPE_CHECKING:
    from vllm import EngineArgs

_PREFIX = "cpu_backend_"


@dataclass(frozen=True)
class PluginConfig:
    local_ranks: int | None = None
    """On the worker's host. vLLM hides the data-parallel size from a dense model's replicas."""
    cpus: int | None = None
    """The most that a rank may use, where a cluster has reserved them."""
    least_step: int | None = None
    """How far max_num_batched_tokens may be lowered. None if the user has chosen it."""
    memory_plan: dict[str, Any] | None = None
    """The fields of a MemoryPlan."""
    default_drafter: bool = False
    """Whether speculative_config is our choice, and not the user's."""
    prefix_cache_bytes: int = 0
    """The cap on KV blocks on disk. 0 if this model keeps none there."""
    overlap: bool = False
    """--enable-dbo, which vLLM would refuse if it still saw it."""


def read(config: VllmConfig) -> PluginConfig:
    given = dict(config.additional_config)
    return PluginConfig(
        **{f.name: given.get(_PREFIX + f.name, f.default) for f in fields(PluginConfig)}
    )


def write(config: "VllmConfig | EngineArgs", **values: object) -> None:
    more = {_PREFIX + name: value for name, value in values.items()}
    config.additional_config = {**config.additional_config, **more}
