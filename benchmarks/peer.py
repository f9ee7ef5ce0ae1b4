"""llama.cpp's side: its own benchmark programs, on the same workloads."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workspace import BenchmarkError, run
from cpu_backend.plugin.benchmark import WARM_UP, Phase, Workload


@dataclass(frozen=True)
class Peer:
    """One way to run llama.cpp."""

    label: str
    binaries: Path
    gguf: Path
    threads: int
    flags: tuple[str, ...]

    def run(self, workload: Workload) -> dict[Phase, float]:
        """Tokens/s of the workload's phases. Loading and a short warm-up are not timed."""
        prompt, steps = workload.prompt_tokens, workload.steps
        if workload.streams == 1 and not steps:
            # The built-in warm-up would read the whole prompt twice; a short one does as well.
            prompts = f"{WARM_UP.prompt_tokens},{prompt}"
            return {"prefill": self._bench("--no-warmup", "-p", prompts, "-n", 0)}
        if workload.streams == 1 and prompt == 1:
            return {"decode": self._bench("-p", 0, "-n", steps)}
        # llama.cpp rounds each stream's context up to a multiple of 256.
        context = workload.streams * -(-(prompt + steps) // 256) * 256
        shape = ("-c", context, "-npp", prompt, "-ntg", steps, "-npl", workload.streams)
        result = self._last_result("llama-batched-bench", "--output-format", "jsonl", *shape)
        return {"prefill": result["speed_pp"], "decode": result["speed_tg"]}

    def _bench(self, *flags: str | int) -> float:
        return self._last_result("llama-bench", "-o", "jsonl", "-r", 1, *flags)["avg_ts"]

    def _last_result(self, program: str, *flags: str | int) -> dict[str, float]:
        common = ("-m", str(self.gguf), "-t", str(self.threads), *self.flags)
        output = run(self.binaries / program, *common, *flags)
        results = [line for line in output.splitlines() if line.startswith("{")]
        if not results:
            raise BenchmarkError(f"{program} printed no result for {self.gguf.name}:\n{output}")
        return json.loads(results[-1])
