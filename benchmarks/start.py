"""How long `vllm serve` takes with an empty store and a warm one, and what servers hold."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks import ours
from benchmarks.server import Server, serve
from benchmarks.workspace import (
    EMBEDDER,
    LARGE_MODEL,
    SMALL_MODEL,
    checkpoint,
    empty_store,
    run,
    verdict,
)
from cpu_backend.cli.bench_table import table

IMPORT = "import vllm.entrypoints.launchers.api_server.entry"
MOST_IMPORTS = 1.3
MOST_EMBEDDER_BYTES = 1.1e9
MOST_EXTRA_SECONDS = 5
MOST_COPIES = 1.3


def weight_memory(pids: Iterable[int], store: Path) -> tuple[int, int]:
    """The bytes of the store's files that these servers map, and their proportional set size."""
    servers = [psutil.Process(pid) for pid in pids]
    processes = [each for server in servers for each in (server, *server.children(recursive=True))]
    maps = [m for p in processes for m in p.memory_maps() if Path(m.path).is_relative_to(store)]
    return sum(Path(path).stat().st_size for path in {m.path for m in maps}), sum(
        m.pss for m in maps
    )


def _import_seconds() -> float:
    began = time.monotonic()
    run(sys.executable, "-c", IMPORT)
    return time.monotonic() - began


def _answer(server: Server) -> Any:
    request = {"prompt": "The sea is", "max_tokens": 32, "temperature": 0, "logprobs": 5}
    return server.post("/v1/completions", request)["choices"]


def _starts(model: str, flags: Sequence[str], replicas: bool) -> dict[str, Any]:
    checkpoint(model)  # Downloading is no part of starting.
    with empty_store() as store:
        with serve(model, flags) as cold:
            expected = _answer(cold)
        with serve(model, flags) as warm:
            result = {"model": model, "cold": cold.start_seconds, "warm": warm.start_seconds}
            result["same_output"] = _answer(warm) == expected
            if replicas:
                with serve(model, flags) as second:
                    _answer(second)
                    result["weights"], result["pss"] = weight_memory([warm.pid, second.pid], store)
    return result


def _embedder_bytes() -> int:
    """The proportional set size of a warm server's processes, after a request."""
    with empty_store():
        for _ in range(2):
            with serve(EMBEDDER, []) as server:
                server.post("/v1/embeddings", {"input": ["A text to embed."]})
                size = server.proportional_bytes()
    return int(size)


def measure(options: Namespace) -> dict[str, Any]:
    imports = [_import_seconds() for _ in range(3)]
    rows = [
        {
            "format": name,
            "small": _starts(SMALL_MODEL, ours.FORMATS[name], replicas=False),
            "large": _starts(options.model or LARGE_MODEL, ours.FORMATS[name], replicas=True),
        }
        for name in options.formats
    ]
    return {"import_seconds": imports, "rows": rows, "embedder_bytes": _embedder_bytes()}


def _lines(row: dict[str, Any], importing: float) -> list[list[str]]:
    small, large = row["small"], row["large"]
    ratio, extra = large["warm"] / importing, large["warm"] - small["warm"]
    copies = large["pss"] / large["weights"] if large["weights"] else 2.0  # Nothing is shared.
    same = small["same_output"] and large["same_output"]
    lines = [
        [f"{each['model']}: cold, warm", f"{each['cold']:.1f} s, {each['warm']:.1f} s", "", ""]
        for each in (small, large)
    ]
    lines += [
        ["warm / import", f"{ratio:.2f}", f"<= {MOST_IMPORTS}", verdict(ratio <= MOST_IMPORTS)],
        [
            "warm, beyond the small model",
            f"{extra:.1f} s",
            f"<= {MOST_EXTRA_SECONDS} s",
            verdict(extra <= MOST_EXTRA_SECONDS),
        ],
        ["warm output against cold", "equal" if same else "differs", "equal", verdict(same)],
        [
            f"copies of {large['weights'] / 1e9:.2f} GB in two replicas",
            f"{copies:.2f}",
            f"< {MOST_COPIES}",
            verdict(copies < MOST_COPIES),
        ],
    ]
    return [[row["format"], *line] for line in lines]


def render(report: dict[str, Any]) -> str:
    importing = median(report["import_seconds"])
    rows = [["", "importing vLLM's server", f"{importing:.1f} s", "", ""]]
    rows += [line for row in report["rows"] for line in _lines(row, importing)]
    held, most = report["embedder_bytes"], MOST_EMBEDDER_BYTES
    rows.append(["", EMBEDDER, f"{held / 1e9:.2f} GB", f"<= {most / 1e9}", verdict(held <= most)])
    return table(["format", "", "measured", "target", ""], rows)
