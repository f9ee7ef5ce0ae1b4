"""Says why the store lacks an entry, if it has another one for the same model."""

import json
from collections.abc import Iterable

from cpu_backend.store import Key

_HASHED = {
    "checkpoint": "the contents of the checkpoint",
    "layout": "the build of the kernels",
    "config": "the model's configuration",
    "source": "the source of cpu-backend or of the model",
    "environment": "vLLM's variables",
    "buffers": "the sizes of the step",
    "traced": "the source that a step runs",
}


def what_changed(wanted: Key, stored: Iterable[Key]) -> str | None:
    """Compared with the most similar entry."""
    wanted = json.loads(json.dumps(wanted))
    kin = [
        key for key in stored if all(key.get(name) == wanted[name] for name in ("kind", "model"))
    ]
    changes = min((_changes(key, wanted) for key in kin), key=len, default=[])
    return ", ".join(changes) or None


def _changes(old: Key, new: Key) -> list[str]:
    changes = []
    for name, value in new.items():
        before = old.get(name)
        if before == value:
            continue
        if name in _HASHED:
            changes.append(_HASHED[name])
        elif name == "engine":
            parts = before if isinstance(before, dict) else {}
            changes += [
                f"vLLM's {part} options" for part in value if parts.get(part) != value[part]
            ]
        elif isinstance(value, dict) and isinstance(before, dict):
            changes += _changes(before, value)
        else:
            changes.append(f"{name} (was {before}, is {value})")
    return changes
