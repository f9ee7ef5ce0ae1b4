"""Measure cpu-backend. Results go to standard output, progress to standard error."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path

from benchmarks import (
    accuracy,
    attention,
    chart,
    checkpoints,
    contest,
    cores,
    embedding,
    experts,
    gguf_files,
    kv_cache,
    latency,
    load,
    mapping,
    neighbour,
    ours,
    overlap,
    python_time,
    ranks,
    restart,
    scaling,
    serving,
    several_models,
    soak,
    speculation,
    speed,
    speed_report,
    start,
)
from benchmarks.targets import CASES
from benchmarks.workspace import BenchmarkError
from cpu_backend.cli.bench import positive
from cpu_backend.errors import Refusal
from cpu_backend.host.settings import SPECULATION

MEASUREMENTS = {
    "speed": (speed, speed_report.render, list(ours.FORMATS)),
    "python-time": (python_time, contest.render, ["4-bit"]),
    "attention": (attention, contest.render, ["4-bit"]),
    "accuracy": (accuracy, accuracy.render, list(accuracy.LIMITS)),
    "load": (load, load.render, list(ours.FORMATS)),
    "serving": (serving, serving.render, ["4-bit"]),
    "start": (start, start.render, ["4-bit"]),
    "mapping": (mapping, mapping.render, ["4-bit"]),
    "ranks": (ranks, contest.render, ["16-bit", "4-bit"]),
    "overlap": (overlap, contest.render, ["4-bit"]),
    "embedding": (embedding, contest.render, ["16-bit", "8-bit"]),
    "experts": (experts, contest.render, ["16-bit"]),
    "neighbour": (neighbour, contest.render, ["4-bit"]),
    "checkpoints": (checkpoints, contest.render, ["4-bit"]),
    "gguf": (gguf_files, contest.render, ["4-bit"]),
    "kv-cache": (kv_cache, contest.render, ["16-bit"]),
    "speculation": (speculation, speculation.render, list(ours.FORMATS)),
    "soak": (soak, soak.render, ["8-bit"]),
    "scaling": (scaling, scaling.render, ["8-bit"]),
    "cores": (cores, cores.render, ["4-bit"]),
    "latency": (latency, contest.render, ["4-bit"]),
    "restart": (restart, contest.render, ["4-bit"]),
    "models": (several_models, contest.render, ["4-bit"]),
}


def _output(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/bench.sh", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, _, formats) in MEASUREMENTS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--model", help="in place of the models that the targets name")
        command.add_argument("--formats", nargs="+", choices=ours.FORMATS, default=formats)
        command.add_argument("--json", type=_output, metavar="FILE", help="save every sample")
    add = {name: command.add_argument for name, command in commands.choices.items()}
    cases = list(CASES)
    add["speed"]("--cases", nargs="+", choices=cases, default=cases)
    contests = [name for name, (_, render, _) in MEASUREMENTS.items() if render is contest.render]
    for name in ("speed", *contests):
        add[name]("--rounds", type=positive, default=5)
    add["overlap"]("--delay", type=positive, default=5, help="milliseconds, in each direction")
    add["speed"]("--no-peers", dest="peers", action="store_false", help="only the release")
    add["accuracy"]("--no-peer", dest="peer", action="store_false", help="skip llama.cpp")
    add["accuracy"]("--ranks", type=positive, default=1, help="tensor-parallel ones")
    add["serving"]("--rounds", type=positive, default=3)
    add["serving"]("--waves", type=positive, default=1, help="multiply the number of requests")
    add["mapping"]("--rounds", type=positive, default=15)
    add["checkpoints"](
        "--schemes", nargs="+", default=checkpoints.SCHEMES, help="see publishing.py"
    )
    add["checkpoints"]("--cases", nargs="+", choices=cases[:3], default=cases[:3])
    add["checkpoints"]("--no-accuracy", dest="accuracy", action="store_false")
    add["gguf"]("--types", nargs="+", default=gguf_files.TYPES, help="as llama-quantize names them")
    add["gguf"]("--cases", nargs="+", choices=gguf_files.CASES, default=gguf_files.CASES)
    for name in ("speed", "gguf"):
        add[name]("--ik", type=Path, metavar="FOLDER", help="of ik_llama.cpp's programs")
    add["kv-cache"]("--dtypes", nargs="+", choices=kv_cache.DTYPES, default=kv_cache.DTYPES)
    add["soak"]("--minutes", type=positive, default=20)
    add["speculation"]("--config", metavar="JSON", help="a --speculative-config to try instead")
    add["speculation"]("--kinds", nargs="+", choices=speculation.KINDS, default=speculation.KINDS)
    add["speculation"]("--prompts", type=Path, default=speculation.PROMPTS)
    drawing = commands.add_parser("chart", help=chart.__doc__)
    drawing.add_argument("report", type=Path, help="from `speed --json`")
    drawing.add_argument("picture", type=_output, help="a .svg or .png file")
    return parser


def main() -> None:
    words = sys.argv[1:]
    if not words or (words[0].startswith("--") and words[0] != "--help"):
        words.insert(0, "speed")
    options = _parser().parse_args(words)
    os.environ[SPECULATION] = "0"  # Random prompts loop, which would flatter drafts.
    # Unwinding stops the engine and the server, which would otherwise outlive this process.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if options.command == "chart":
            chart.draw(json.loads(options.report.read_text()), options.picture)
            return
        module, render, _ = MEASUREMENTS[options.command]
        report = module.measure(options)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        print(render(report))
        sys.exit(int(report.get("failed", False)))
    except (BenchmarkError, Refusal, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
