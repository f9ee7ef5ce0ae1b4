"""Timed workloads on a `vllm.LLM`.

vLLM is imported only when they run, so that describing one costs nothing. The benchmarks also load
this file into the last release's environment, so it must not need the rest of the plugin.
"""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from cpu_backend.errors import Refusal

if TYPE_CHECKING:
    from vllm import LLM, SamplingParams

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Workload:
    """Streams that each read a prompt, which yields one token, and then decode `steps` more."""

    streams: int
    prompt_tokens: int
    steps: int


PREFILL = Workload(streams=1, prompt_tokens=512, steps=0)
DECODE = Workload(streams=1, prompt_tokens=1, steps=64)
BATCH = Workload(streams=16, prompt_tokens=4, steps=16)
QUERY = Workload(streams=1, prompt_tokens=16, steps=0)
PASSAGES = Workload(streams=32, prompt_tokens=200, steps=0)
WARM_UP = Workload(streams=1, prompt_tokens=16, steps=1)


@dataclass(frozen=True)
class Weights:
    """The weights' size, and what their matrix products cost. Attention is not counted."""

    held_bytes: int
    streamed_bytes: int
    multiply_adds: int
    head_multiply_adds: int

    def bytes_per_token(self, workload: Workload, phase: Phase) -> float:
        sharing = workload.streams * (workload.prompt_tokens if phase == "prefill" else 1)
        return self.streamed_bytes / sharing

    def flops_per_token(self, workload: Workload, phase: Phase) -> float:
        # Of a prompt's tokens, only the last goes through the output head.
        headless = 1 - 1 / workload.prompt_tokens if phase == "prefill" else 0
        return 2 * (self.multiply_adds - headless * self.head_multiply_adds)


@dataclass(frozen=True)
class Limits:
    """Bytes read per second, and operations per second, on the engine's threads."""

    read_bandwidth: float
    peak_flops: float
    """In float32."""
    peak_bfloat16_flops: float
    peak_int8_ops: float


def rates(workload: Workload, arrivals: Sequence[tuple[float, int]]) -> dict[Phase, float]:
    """Tokens/s from the (seconds since submission, stream) of every generated token.

    Decoding is timed only while all streams do it: from the last first token to the first last.
    """
    first = {stream: moment for moment, stream in reversed(arrivals)}
    last = {stream: moment for moment, stream in arrivals}
    start, end = max(first.values()), min(last.values())
    result: dict[Phase, float] = {"prefill": workload.streams * workload.prompt_tokens / start}
    if workload.steps:
        if end <= start:
            raise Refusal(
                f"The {workload.streams} streams never decoded together, so there is no rate to "
                "report. Raise --max-num-batched-tokens or the KV cache's size."
            )
        result["decode"] = sum(start < moment <= end for moment, _ in arrivals) / (end - start)
    return result


class Engine:
    """A running `vllm.LLM`, and the measurements that can be made on it."""

    def __init__(self, llm: "LLM") -> None:
        self.llm = llm
        self._random = random.Random(0)

    @property
    def pools(self) -> bool:
        """Whether the model embeds, scores or classifies texts, and generates none."""
        return bool(self.llm.model_config.runner_type == "pooling")

    def fit(self, workload: Workload) -> Workload:
        """The workload, cut down to this engine's context length and batch size."""
        context = self.llm.model_config.max_model_len
        most_streams = self.llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
        prompt_tokens = min(workload.prompt_tokens, context - 1)
        steps = min(workload.steps, context - 1 - prompt_tokens)
        if prompt_tokens < 1 or (workload.steps and not steps):
            raise Refusal(f"{context} tokens of context are too few. Raise --max-model-len.")
        return Workload(min(workload.streams, most_streams), prompt_tokens, steps)

    def run(self, workload: Workload, seed: int | None = None) -> dict[Phase, float]:
        """Tokens/s of each phase, as the engine's caller sees them. A seed repeats its prompts."""
        from vllm.sampling_params import RequestOutputKind

        core, prompts = self.llm.llm_engine, self._prompts(workload, seed)
        if self.pools:
            began = time.perf_counter()
            self.llm.encode(prompts, pooling_task=self.llm.supported_tasks[0], use_tqdm=False)
            seconds = time.perf_counter() - began
            return {"prefill": workload.streams * workload.prompt_tokens / seconds}
        params = self._greedy(workload, output_kind=RequestOutputKind.DELTA)
        arrivals: list[tuple[float, int]] = []
        began = time.perf_counter()
        for stream, prompt in enumerate(self.llm.renderer.render_cmpl(prompts)):
            core.add_request(str(stream), prompt, params)
        while core.has_unfinished_requests():
            outputs = core.step()
            now = time.perf_counter() - began
            for output in outputs:
                arrivals += [(now, int(output.request_id))] * len(output.outputs[0].token_ids)
        return rates(workload, arrivals)

    def throughput(self, workload: Workload) -> float:
        """Generated tokens per second of a whole `LLM.generate` call, prompts included."""
        prompts, params = self._prompts(workload), self._greedy(workload)
        began = time.perf_counter()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - began
        return sum(len(output.outputs[0].token_ids) for output in outputs) / seconds

    def profile(self, workload: Workload) -> dict[str, float]:
        """Seconds per op on the first rank, slowest first; "other" is the rest of the wall time."""
        self.llm.collective_rpc("start_op_profile")
        began = time.perf_counter()
        self.run(workload)
        total = time.perf_counter() - began
        seconds = self.llm.collective_rpc("stop_op_profile")[0]
        ranked = dict(sorted(seconds.items(), key=lambda item: -item[1]))
        return ranked | {"other": max(0.0, total - sum(seconds.values()))}

    def use_threads(self, count: int) -> int:
        """Each rank computes on so many from now on, or on all that it has. Returns the number."""
        return min(self.llm.collective_rpc("use_threads", args=(count,)))

    def weights(self) -> Weights:
        return Weights(**self._total_over_ranks("weight_stats"))

    def drafter(self) -> dict[str, Any]:
        """Its name, and its bytes on each rank."""
        return self.llm.collective_rpc("drafter_report")[0]

    def stop_drafting(self) -> None:
        """For the rest of this engine's life. Random prompts loop, which would flatter drafts."""
        self.llm.collective_rpc("stop_drafting")

    def limits(self) -> Limits:
        return Limits(**self._total_over_ranks("machine_limits"))

    def _total_over_ranks(self, method: str) -> dict[str, Any]:
        ranks = self.llm.collective_rpc(method)
        return {key: sum(rank[key] for rank in ranks) for key in ranks[0]}

    def _prompts(self, workload: Workload, seed: int | None = None) -> list[dict[str, list[int]]]:
        """Without a seed, new random tokens each time, so that the prefix cache always misses."""
        generator = self._random if seed is None else random.Random(f"seed {seed}")
        vocabulary = range(self.llm.model_config.get_vocab_size())
        return [
            {"prompt_token_ids": generator.choices(vocabulary, k=workload.prompt_tokens)}
            for _ in range(workload.streams)
        ]

    @staticmethod
    def _greedy(workload: Workload, **options: object) -> "SamplingParams":
        from vllm import SamplingParams

        tokens = workload.steps + 1
        return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **options)
