"""`cpu-backend bench`: how fast a model runs here, and how near that is to the machine's limits."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from statistics import median
from typing import Any

from cpu_backend.cli import doctor
from cpu_backend.cli.bench_table import share, spread, table
from cpu_backend.cli.server_flags import without_secrets
from cpu_backend.plugin import benchmark, benchmark_start, command
from cpu_backend.plugin.benchmark import Engine, Phase, Workload

CASES: dict[str, tuple[Workload, Phase]] = {
    "prefill": (benchmark.PREFILL, "prefill"),
    "decode": (benchmark.DECODE, "decode"),
    "batch": (benchmark.BATCH, "decode"),
}
POOLING_CASES: dict[str, tuple[Workload, Phase]] = {
    "query": (benchmark.QUERY, "prefill"),
    "passages": (benchmark.PASSAGES, "prefill"),
}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def thread_counts(text: str) -> list[int]:
    return sorted({positive(word.strip()) for word in text.strip(", ").split(",")})


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="cpu-backend bench",
        usage="%(prog)s MODEL [--json] [--rounds N] [--threads N,N,...] [vLLM flags]",
        description="Measure how fast a model generates or embeds, and show where the time goes.",
        epilog="Other flags go to vLLM, for example --quantization cpu_int4.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--threads",
        type=thread_counts,
        default=[],
        metavar="N,N,...",
        help="measure again with so many threads in each rank",
    )
    options, rest = parser.parse_known_args(argv)
    if not rest:
        parser.error("name the model: a Hugging Face name, a folder or a GGUF file")
    machine = doctor.describe()  # An engine would narrow this thread's CPUs.
    if options.threads and options.threads[-1] > (cpus := len(machine["allowed_cpus"])):
        parser.error(f"--threads asks for {options.threads[-1]}, but only {cpus} CPUs are allowed")
    versions = {name: version(name) for name in ("cpu-backend", "vllm", "torch")}
    flags = command.read_flags(rest)
    others = rest[1:] if rest[0] == flags.model else rest
    report: dict[str, Any] = {"model": flags.model, "flags": without_secrets(others)}
    report |= {"machine": machine, "versions": versions}
    with benchmark_start.engine_for(flags) as engine:
        report["drafter"] = engine.drafter()
        engine.stop_drafting()
        report |= measure(engine, options.rounds)
        report["sweep"] = [
            {"threads": engine.use_threads(count)} | measure(engine, options.rounds)
            for count in options.threads
        ]
    print(json.dumps(report, indent=2) if options.json else render(report))
    return 0


def measure(engine: Engine, rounds: int) -> dict[str, Any]:
    wanted = POOLING_CASES if engine.pools else CASES
    fitted = {name: engine.fit(workload) for name, (workload, _) in wanted.items()}
    engine.run(engine.fit(benchmark.WARM_UP))
    weights, limits = engine.weights(), engine.limits()
    cases = {}
    for name, (_, phase) in wanted.items():
        print(f"Measuring {name}", file=sys.stderr)
        workload = fitted[name]
        samples = [engine.run(workload)[phase] for _ in range(rounds)]
        rate = median(samples)
        traffic = rate * weights.bytes_per_token(workload, phase)
        flops = rate * weights.flops_per_token(workload, phase)
        cases[name] = asdict(workload) | {
            "tokens_per_second": rate,
            "samples": samples,
            "bytes_per_second": traffic,
            "bandwidth_share": traffic / limits.read_bandwidth,
            "flops": flops,
            "flops_share": flops / limits.peak_flops,
            "op_seconds": engine.profile(workload),
        }
        if engine.pools:
            cases[name]["texts_per_second"] = rate / workload.prompt_tokens
    return {"weights": asdict(weights), "limits": asdict(limits), "cases": cases}


def render(report: dict[str, Any]) -> str:
    cases, limits, drafter = report["cases"], report["limits"], report["drafter"]
    bandwidth, peak = limits["read_bandwidth"], limits["peak_flops"]
    speeds = [
        [
            name,
            f"{case['streams']} x ({case['prompt_tokens']} + {case['steps']})",
            spread(case["samples"]),
            share(case["bytes_per_second"], bandwidth),
            share(case["flops"], peak),
        ]
        for name, case in cases.items()
    ]
    profiles = [case["op_seconds"] for case in cases.values()]
    ops = sorted(set().union(*profiles), key=lambda op: (-_mean_share(op, profiles), op))
    breakdown = [[op, *(f"{_mean_share(op, [one]):.1%}" for one in profiles)] for op in ops]
    texts = [
        f"{name}: {case['texts_per_second']:.1f} texts/s."
        for name, case in cases.items()
        if "texts_per_second" in case
    ]
    drafting = (
        f"Drafter: {drafter['name']}, in {drafter['bytes'] / 1e9:.2f} GB. These runs draft "
        "nothing, since their random prompts would flatter it."
    )
    title = " ".join([report["model"], *report["flags"]])
    sections = [
        f"{title}: {report['weights']['held_bytes'] / 1e9:.2f} GB of weights\n"
        f"This machine reads {bandwidth / 1e9:.1f} GB/s and peaks at {peak / 1e9:.0f} GFLOP/s "
        f"in float32; integer kernels can exceed that.\n{' '.join(texts) or drafting}",
        table(["", "streams x (prompt + steps)", "tokens/s", "GB/s", "GFLOP/s"], speeds),
        table(["share of time", *cases], breakdown),
        '"other" is the Python around the ops: scheduling, filling the batch and detokenizing.',
    ]
    if report["sweep"]:
        sweep = [
            [
                str(run["threads"]),
                *(spread(case["samples"]) for case in run["cases"].values()),
                f"{run['limits']['read_bandwidth'] / 1e9:.1f}",
            ]
            for run in report["sweep"]
        ]
        sections.append(table(["tokens/s by threads", *cases, "GB/s that they can read"], sweep))
    return "\n\n".join(sections)


def _mean_share(op: str, profiles: Sequence[dict[str, float]]) -> float:
    return sum(one.get(op, 0) / sum(one.values()) for one in profiles) / len(profiles)
