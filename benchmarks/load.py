"""How long a model takes to load, and how much memory it then holds."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import ours
from benchmarks.workspace import LARGE_MODEL, checkpoint, empty_store, verdict
from cpu_backend.cli.bench_table import table
from cpu_backend.plugin.benchmark import Engine

MOST_OVERHEAD_BYTES = 2e9
MOST_LOAD_SECONDS = 60


def footprint(remote: ours.Remote, model: str, weight_format: str) -> dict[str, Any]:
    """Taken after one short request: KV pages are committed only when used, so they add little."""
    if ours.FORMATS[weight_format]:
        weights = remote.call(Engine.weights).held_bytes
    else:
        weights = sum(file.stat().st_size for file in checkpoint(model).glob("*.safetensors"))
    memory = [process.memory_full_info() for process in remote.processes]
    return {
        "model": model,
        "format": weight_format,
        "import_seconds": remote.import_seconds,
        "load_seconds": remote.load_seconds,
        "weight_bytes": weights,
        "engine_bytes": max(one.rss for one in memory),
        "engine_peak_bytes": max(_peak_bytes(process.pid) for process in remote.processes),
        # The proportional size counts a page that the processes share only once.
        "total_bytes": sum(one.pss for one in memory),
    }


def _peak_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or LARGE_MODEL
    checkpoint(model)  # Downloading is no part of loading.
    loads = []
    for weight_format in options.formats:
        with empty_store(), ours.start(model, ours.FORMATS[weight_format]) as remote:
            loads.append(footprint(remote, model, weight_format))
    return {"loads": loads}


def _cells(load: dict[str, Any]) -> list[str]:
    overhead = max(load["engine_bytes"], load["total_bytes"]) - load["weight_bytes"]
    sizes = ("weight_bytes", "engine_bytes", "engine_peak_bytes", "total_bytes")
    return [
        f"{load['model'].rpartition('/')[2]} {load['format']}",
        f"{load['import_seconds']:.0f}",
        f"{load['load_seconds']:.0f} {verdict(load['load_seconds'] < MOST_LOAD_SECONDS)}",
        *(f"{load[size] / 1e9:.2f}" for size in sizes),
        f"{overhead / 1e9:.2f} {verdict(overhead <= MOST_OVERHEAD_BYTES)}",
    ]


def render(report: dict[str, Any]) -> str:
    header = ["", "import s", f"load s (< {MOST_LOAD_SECONDS})", "weights GB", "engine GB"]
    header += ["at its peak", "all processes", f"beyond weights (<= {MOST_OVERHEAD_BYTES / 1e9:g})"]
    return table(header, [_cells(load) for load in report["loads"]])
