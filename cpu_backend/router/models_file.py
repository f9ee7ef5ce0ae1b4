"""Reads the file of --models: from a served name to the keys of vLLM's --config."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cpu_backend.errors import Refusal
from cpu_backend.host.config_file import as_flag

_IDLE = "--idle-seconds"
# These describe the port, which is the router's.
_PORT_FLAGS = re.compile(
    "--(host|port|uds|api-key|https|ssl-.*|enable-ssl-refresh|allow-credentials|root-path|config"
    "|allowed-(origins|methods|headers)|grpc.*|headless|shutdown-timeout)"
)
_CURLY_QUOTES = "“”‘’„"  # noqa: RUF001
_EXAMPLE = "Write a name and a colon, and indent its options below it, such as `model: ...`."


@dataclass(frozen=True)
class Entry:
    name: str
    options: dict[str, Any]
    """By flag, such as {"--max-model-len": 512}."""
    idle_seconds: float | None = None


class _Loader(yaml.SafeLoader):
    """Keeps a key such as `1.10` or `no` as text, and refuses one that is repeated."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                key.tag, key.value = self.DEFAULT_SCALAR_TAG, _unquoted(key.value)
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read(path: str) -> list[Entry]:
    try:
        # YAML finds the encoding by the BOM.
        models = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise Refusal(f"--models {path} cannot be read: {error}. Correct the file.") from None
    if not isinstance(models, dict) or not models:
        raise Refusal(f"--models {path} names no model. {_EXAMPLE}")
    return [_entry(str(name), keys, f"In {path}, {name!r}") for name, keys in models.items()]


def _entry(name: str, keys: object, where: str) -> Entry:
    if not name or name.startswith("-"):
        raise Refusal(f"{where} cannot be a model's name. Start it with a letter or a digit.")
    if not isinstance(keys, dict | None):
        raise Refusal(f"{where} is followed by {keys!r}, and not by options. {_EXAMPLE}")
    options: dict[str, Any] = {}
    for key, value in (keys or {}).items():
        flag = as_flag(key)
        if flag in options:
            raise Refusal(f"{where} sets {flag[2:]} twice. Remove one.")
        if _PORT_FLAGS.fullmatch(flag):
            raise Refusal(
                f"{where} sets {key}, but all models share one port. Remove it, and see "
                "`cpu-backend serve --models FILE --help` for the port's flags."
            )
        if value is None:
            raise Refusal(f"{where} gives {key} no value. Give it one, or remove it.")
        options[flag] = _unquoted(value) if isinstance(value, str) else value
    if str(model := options.get("--model", name)).startswith("-"):
        raise Refusal(f"{where} sets model to {model!r}, which is no model's name. Correct it.")
    idle = options.pop(_IDLE, None)
    return Entry(name, {"--model": name} | options, None if idle is None else _seconds(idle, where))


def _seconds(value: object, where: str) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise Refusal(
            f"{where} sets idle-seconds to {value!r}. Give a number of seconds, such as 300, or "
            "remove it to keep the model awake."
        )
    return seconds


def _unquoted(text: str) -> str:
    """YAML takes the quotes of a word processor for letters."""
    is_quoted = len(text) > 1 and text[0] in _CURLY_QUOTES and text[-1] in _CURLY_QUOTES
    return text[1:-1] if is_quoted else text
