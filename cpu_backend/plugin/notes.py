"""What one process learns or decides, and the workers must know. It travels in vLLM's config."""

from dataclasses import dataclass, fields
from typing import Any

_PREFIX = "cpu_backend_"


@dataclass(frozen=True)
class Notes:
    local_ranks: int | None = None
    """On the worker's host. vLLM hides the data-parallel size from a dense model's replicas."""
    cpus: int | None = None
    """The most that a rank may use, where a cluster has reserved them."""
    weight_bytes: int | None = None
    """An estimate for one rank."""
    overlap: bool = False
    """--enable-dbo, which vLLM would refuse if it still saw it."""


def read(config: Any) -> Notes:
    given = dict(config.additional_config)
    return Notes(**{f.name: given.get(_PREFIX + f.name, f.default) for f in fields(Notes)})


def write(config: Any, **values: Any) -> None:
    more = {_PREFIX + name: value for name, value in values.items()}
    config.additional_config = {**config.additional_config, **more}
