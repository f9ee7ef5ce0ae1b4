"""Write a quantized model, with its tokenizer and template, that `vllm serve FOLDER` serves."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from cpu_backend.errors import Refusal
from cpu_backend.host import config_file
from cpu_backend.host.units import format_bytes

_FORMATS = ("cpu_int8", "cpu_int4")


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="cpu-backend export", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="in 16 or 32 bits: a hub id, folder or GGUF file")
    add("folder", metavar="FOLDER", help="must be new or empty")
    add("--quantization", "-q", type=str.lower, choices=_FORMATS)
    add("--revision", help="of the model on the hub")
    add("--trust-remote-code", action="store_true")
    add("--config", metavar="FILE", help="vLLM's file, which may give all of these but the folder")
    path, words = config_file.extract(argv)
    configured = config_file.read(path) if path else {}
    for name in ("model", "quantization", "revision"):
        if configured.get(f"--{name}") is not None:
            parser.set_defaults(**{name: str(configured[f"--{name}"])})
    parser.set_defaults(trust_remote_code=configured.get("--trust-remote-code") is True)
    options = parser.parse_intermixed_args(words)
    if options.model is None:
        parser.error("name the model, and then the folder")
    if options.quantization not in _FORMATS:
        parser.error(f"--quantization must be {' or '.join(_FORMATS)}")
    folder = Path(options.folder).expanduser().resolve()
    _require_free(folder)
    # Unwinding removes what has been written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    from cpu_backend.plugin.exporting import export

    size = export(
        options.model, folder, options.quantization, options.trust_remote_code, options.revision
    )
    print(f"Wrote {format_bytes(size)} of {options.quantization} weights to {folder}.")
    return 0


def _require_free(folder: Path) -> None:
    nearest = next(each for each in folder.parents if each.exists()) if folder.parents else folder
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise Refusal(
            f"{nearest} is no folder that you may write to. Name another place for the export."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise Refusal(
            f"{folder} exists, and an export overwrites nothing. Name a new or empty folder."
        )
    if folder.is_mount() or folder == Path.cwd():
        raise Refusal(
            f"An export takes the place of {folder}, which is in use. Name a folder inside it."
        )
