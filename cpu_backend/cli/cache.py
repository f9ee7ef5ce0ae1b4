"""Show, check or shrink the store of packed weights and recorded steps."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from cpu_backend.cli.bench_table import table
from cpu_backend.errors import Refusal
from cpu_backend.host import config_file, settings
from cpu_backend.host.units import format_bytes
from cpu_backend.store import Store, upkeep
from cpu_backend.store.blocks import BlockFiles
from cpu_backend.store.checkpoints import model_name

_ID_LENGTH = 12


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    store = Store(settings.cache_dir(), settings.cache_size())
    try:
        report, text = options.action(store, options)
    except OSError as error:
        raise Refusal(
            f"The store in {store.folder.path} cannot be used: {error}. Mend that and try again, "
            f"or name another folder in {settings.CACHE_DIR}."
        ) from None
    print(json.dumps(report) if options.json else text)
    return 1 if report.get("damaged") else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cpu-backend cache", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="{list,verify,prune}")
    for name, action in {"list": _list, "verify": _verify, "prune": _prune}.items():
        command = commands.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(action=action)
    size = commands.choices["prune"].add_mutually_exclusive_group()
    size.add_argument(
        "model", nargs="?", metavar="MODEL", help="remove only this model, or the entry of this id"
    )
    size.add_argument("--model", dest="named", metavar="MODEL", help=argparse.SUPPRESS)
    size.add_argument("--config", metavar="FILE", help="remove only the model of vLLM's file")
    size.add_argument("--max-size", metavar="SIZE", help="in place of the cap, such as 4GiB")
    size.add_argument(
        "--all", dest="max_size", action="store_const", const="0", help="--max-size 0"
    )
    return parser


def _list(store: Store, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Show the entries, most recently used first."""
    found = upkeep.survey(store.folder)
    entries = [_describe(record) for record in found.records]
    header = ["entry", "kind", "model", "format", "variant", "size", "last used", "state"]
    lines = [table(header, [_row(entry) for entry in entries])] if entries else []
    lines.append(f"{store.folder.path}: {_totals(found)} of at most {format_bytes(store.cap)}")
    prefixes = BlockFiles(settings.cache_dir(), 0)
    if sizes := prefixes.sizes():
        blocks = _count(len(sizes), "KV block", "KV blocks")
        lines.append(f"{prefixes.path}: {blocks} of users' prompts, {format_bytes(sum(sizes))}")
    report = {"folder": str(store.folder.path), "entries": entries, "cap_bytes": store.cap}
    report["prefix_bytes"] = sum(sizes)
    return report | {"artifacts": len(found.artifacts), "bytes": found.size}, "\n".join(lines)


def _verify(store: Store, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Check every byte against its SHA-256. Exits with 1 if an entry is damaged."""
    damaged = store.verify()
    lines = [f"{name[:_ID_LENGTH]}: {fault}" for name, fault in damaged.items()]
    verdict = f"{len(damaged)} damaged. A start rebuilds them, and `prune` removes them."
    lines.append(f"{_totals(upkeep.survey(store.folder))}: {verdict if damaged else 'all sound.'}")
    return {"damaged": damaged}, "\n".join(lines)


def _prune(store: Store, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Remove what is damaged or left over, then the least recently used entries over the cap."""
    cap, model = store.cap, _model_to_remove(options)
    if options.max_size is not None:
        cap = settings.size_or_zero({"--max-size": options.max_size}, "--max-size", cap)
    if model is None:
        before, after = upkeep.prune(store.folder, cap, store.verify() if cap else ())
    else:
        before, after = upkeep.prune(store.folder, sys.maxsize, _entries_of(store, model))
    removed, freed = len(before.records) - len(after.records), before.size - after.size
    in_use = sum(record.in_use for record in after.records)
    text = f"Removed {_count(removed, 'entry', 'entries')}, {format_bytes(freed)}."
    text += f" Left: {_totals(after)}" + (f"; {in_use} in use." if in_use else ".")
    if model is None and (gone := _prune_prefixes(everything=not cap and bool(options.max_size))):
        text += f" Also removed {format_bytes(gone)} of users' prompts."
    return {"removed_entries": removed, "freed_bytes": freed, "bytes": after.size}, text


def _prune_prefixes(everything: bool) -> int:
    """Their cap may be set for the server alone, so its absence here removes nothing."""
    files = BlockFiles(settings.cache_dir(), 0 if everything else settings.prefix_cache_size())
    before = sum(files.sizes())
    if everything or files.cap:
        files.prune()
    return before - sum(files.sizes())


def _model_to_remove(options: argparse.Namespace) -> str | None:
    if options.config is None:
        return options.model if options.named is None else options.named
    if (model := config_file.read(options.config).get("--model")) is None:
        raise Refusal(f"--config {options.config} names no model. Name the model in its place.")
    return str(model)


def _entries_of(store: Store, model: str) -> list[str]:
    names = {
        record.id: model_name(str(record.entry.key.get("model")))
        for record in upkeep.survey(store.folder).records
        if record.entry
    }
    wanted = model.strip()
    found = [
        entry
        for entry, name in names.items()
        if _is_named(name, wanted) or (len(wanted) >= _ID_LENGTH and entry.startswith(wanted))
    ]
    if not found:
        known = ", ".join(sorted(set(names.values()))) or "none"
        raise Refusal(f"The store has no model {model!r}, so nothing was removed. It has: {known}.")
    return found


def _is_named(stored: str, typed: str) -> bool:
    if os.path.isabs(stored):  # The folder may be gone by now.
        return bool(typed) and os.path.realpath(typed) == os.path.realpath(stored)
    stored, (repository, _, tag) = stored.lower(), model_name(typed).lower().partition(":")
    is_its_gguf = stored.startswith(f"{repository}/") and "/" in repository and tag in stored
    return stored == repository or is_its_gguf


def _describe(record: upkeep.Record) -> dict[str, Any]:
    state = "in use" if record.in_use else "idle"
    if record.entry is None:
        state = "damaged" if record.damage else "other format"
    return {
        "id": record.id,
        "key": record.entry.key if record.entry else {},
        "names": len(record.entry.names) if record.entry else 0,
        "artifacts": len(record.artifacts),
        "bytes": sum(artifact.size for artifact in record.artifacts),
        "last_used": record.last_used,
        "state": state,
    }


def _row(entry: dict[str, Any]) -> list[str]:
    key = entry["key"]
    form = key.get("quantization") or key.get("dtype")
    words = (key.get("kind"), key.get("model"), form, key.get("variant"))
    return [
        entry["id"][:_ID_LENGTH],
        *(str(word or "-") for word in words),
        format_bytes(entry["bytes"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"])),
        entry["state"],
    ]


def _totals(found: upkeep.Survey) -> str:
    entries = _count(len(found.records), "entry", "entries")
    artifacts = _count(len(found.artifacts), "artifact", "artifacts")
    return f"{entries}, {artifacts}, {format_bytes(found.size)}"


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
