"""The patch of vLLM's loader of sharded checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from cpu_backend.plugin.compat.patching import replaced


def reading_shards_with(
    load: Callable[[Any, Path, str | None], None],
) -> AbstractContextManager[None]:
    """Inside, `--load-format sharded_state` calls `load(model, folder, pattern)`.

    vLLM's loader takes whatever files match, and pads a tensor that is too small. Registering
    another under its name would warn at every start.
    """
    from vllm.model_executor.model_loader import ShardedStateLoader

    def load_weights(loader: Any, model: Any, config: Any) -> None:
        folder = loader._prepare_weights(config.model_weights or config.model, config.revision)
        load(model, Path(folder), loader.pattern)

    return replaced(ShardedStateLoader, "load_weights", load_weights)
