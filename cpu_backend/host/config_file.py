"""Finds and reads the YAML file of vLLM's --config, alike for vLLM and for our launchers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cpu_backend.errors import Refusal

FLAG = "--config"


def extract(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The file that a command line names, and the command line without it."""
    paths, rest = [], []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if name == FLAG:
            paths.append(value if equals else next(remaining, ""))
        else:
            rest.append(word)
    if len(paths) > 1:
        raise Refusal(
            f"{FLAG} is given {len(paths)} times ({', '.join(paths)}), but vLLM reads one file. "
            "Merge them."
        )
    if paths == [""]:
        raise Refusal(f"{FLAG} names no file. Name a YAML file, or remove the flag.")
    return paths[0] if paths else None, rest


def read(path: str) -> dict[str, Any]:
    """The file's values by flag, such as {"--max-model-len": 512}."""
    import yaml  # A dry run of a launcher works without it, as long as no file is named.

    try:
        content = Path(path).expanduser().read_bytes()  # YAML finds the encoding by the BOM.
        values, texts = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise Refusal(f"{FLAG} {path} cannot be read: {error}. Name a YAML file.") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise Refusal(
            f"{FLAG} {path} holds no options. Write one on each line, such as `port: 8000`, with "
            "a space after the colon."
        )
    options = {}
    for key, value in values.items():
        flag = as_flag(str(key))
        if flag == FLAG:
            raise Refusal(f"{FLAG} {path} names another file, which vLLM would ignore. Merge them.")
        if flag == "--api-key":  # YAML would take the key 0123 for 83, and `no` for false.
            value = (texts.get(key, value) or "") if value is not None else ""
        options[flag] = value
    return options


def as_flag(key: str) -> str:
    """Underscores stand for dashes, but not after a dot, where the fields of a JSON value begin."""
    name, dot, fields = key.lstrip("-").partition(".")
    return f"--{name.replace('_', '-').lower()}{dot}{fields}"
