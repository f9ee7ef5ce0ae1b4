"""llama.cpp's side: its own benchmark programs, on the same workloads."""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workspace import BenchmarkError, directory, run
from cpu_backend.plugin.benchmark import WARM_UP, Phase, Workload


@dataclass(frozen=True)
class Peer:
    """One way to run llama.cpp."""

    label: str
    binaries: Path
    gguf: Path
    threads: int
    flags: tuple[str, ...]
    is_ik: bool = False
    """ik_llama.cpp repacks its weights if asked, and has older forms of the programs."""

    def run(self, workload: Workload) -> dict[Phase, float]:
        """Tokens/s of the workload's phases. Loading and a short warm-up are not timed."""
        prompt, steps = workload.prompt_tokens, workload.steps
        if workload.streams == 1 and not steps:
            # The built-in warm-up would read the whole prompt twice; a short one does as well.
            cold = ("-w", 0) if self.is_ik else ("--no-warmup",)
            return {
                "prefill": self._bench(*cold, "-p", f"{WARM_UP.prompt_tokens},{prompt}", "-n", 0)
            }
        if workload.streams == 1 and prompt == 1:
            return {"decode": self._bench("-p", 0, "-n", steps)}
        # llama.cpp rounds each stream's context up to a multiple of 256.
        context = workload.streams * -(-(prompt + steps) // 256) * 256
        shape = ("-c", context, "-npp", prompt, "-ntg", steps, "-npl", workload.streams)
        output = self._run("llama-batched-bench", *["-rtr"] * self.is_ik, *shape)
        if not (rows := re.findall(r"^\|( +\d+ \|.*)", output, re.MULTILINE)):
            raise BenchmarkError(
                f"llama-batched-bench printed no result for {self.gguf.name}:\n{output}"
            )
        cells = rows[-1].split("|")
        return {"prefill": float(cells[5]), "decode": float(cells[7])}

    def _bench(self, *flags: str | int) -> float:
        output = self._run("llama-bench", *["-rtr", 1] * self.is_ik, "-o", "json", "-r", 1, *flags)
        return float(re.findall(r'"avg_ts": ([\d.]+)', output)[-1])

    def _run(self, program: str, *flags: object) -> str:
        common = ("-m", str(self.gguf), "-t", str(self.threads), *self.flags)
        path = self.binaries.resolve() / program
        # ik_llama.cpp leaves a log in its working directory.
        return run(path, *common, *map(str, flags), with_errors=True, cwd=directory())
