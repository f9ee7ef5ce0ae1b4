"""One engine that answers calls on standard input, for the comparisons with another installation.

That installation's Python runs this file by its path. So it uses only vLLM's API and the worker's
profiling calls, and takes the workloads from this checkout, whichever cpu-backend is installed.
"""

import importlib.util
import itertools
import json
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

_STEPS = 100


def _workloads() -> ModuleType:
    path = Path(__file__).parents[1] / "cpu_backend" / "plugin" / "benchmark.py"
    spec = importlib.util.spec_from_file_location("workloads", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _started(model: str, flags: Sequence[str]) -> Iterator[Any]:
    """With `vllm.LLM`'s defaults, changed only by these flags."""
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    defaults, given = (vars(parser.parse_args(words)) for words in ([], [*flags]))
    llm = LLM(model, **{name: value for name, value in given.items() if value != defaults[name]})
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def time_the_worker(worker: Any) -> None:
    """From now on, `worker.step_seconds` adds up the time in its two calls of each step."""

    def timed(call: Callable[..., object], *arguments: object) -> object:
        began = time.perf_counter()
        result = call(*arguments)
        worker.step_seconds += time.perf_counter() - began
        return result

    for name in ("execute_model", "sample_tokens"):
        setattr(worker, name, partial(timed, getattr(worker, name)))
    worker.step_seconds = 0.0


def python_milliseconds(llm: Any, adapter: str | None) -> dict[str, float]:
    """A decode step of one stream, less the time in replayed ops.

    `worker` is our part, sampling included. `engine` adds vLLM's scheduler and detokenizer.
    """
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    core, (worker,) = llm.llm_engine, llm.collective_rpc(lambda worker: worker)
    params = SamplingParams(temperature=0, max_tokens=4 * _STEPS, ignore_eos=True)
    lora = LoRARequest("adapter", 1, adapter) if adapter else None
    name = core.add_request("one", {"prompt_token_ids": [5, 6, 7]}, params, lora_request=lora)
    for _ in range(4):
        core.step()
    llm.collective_rpc("start_op_profile")
    worker.step_seconds, began = 0.0, time.perf_counter()
    for _ in range(_STEPS):
        core.step()
    seconds = {"worker": worker.step_seconds, "engine": time.perf_counter() - began}
    (profile,) = llm.collective_rpc("stop_op_profile")
    core.abort_request([name], internal=True)
    core.step()
    in_ops = sum(spent for op, spent in profile.items() if op not in ("sampling", "drafting"))
    return {part: (spent - in_ops) / _STEPS * 1e3 for part, spent in seconds.items()}


def attention_seconds(llm: Any, context: int, tokens: int, steps: int) -> float:
    """In that op, for new tokens after a context that is in the prefix cache."""
    from vllm import SamplingParams

    def generate(new_tokens: int, max_tokens: int) -> None:
        vocabulary = range(llm.model_config.get_vocab_size())
        prompt = random.Random(0).choices(vocabulary, k=context)
        prompt += random.choices(vocabulary, k=new_tokens)
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)

    generate(1, 1)
    llm.collective_rpc("start_op_profile")
    generate(tokens, steps)
    (profile,) = llm.collective_rpc("stop_op_profile")
    return profile["attention"]


def vary_token_count(worker: Any) -> None:
    """Give each step 1, 2 or 3 tokens in turn, by drafts that cost nothing to make."""
    from vllm.v1.outputs import DraftTokenIds

    counts, requests = itertools.cycle((0, 1, 2)), worker.model_runner.req_states.req_id_to_index

    def draft() -> DraftTokenIds:
        return DraftTokenIds(list(requests), [[1] * next(counts) for _ in requests])

    worker.model_runner.take_draft_token_ids = draft


def main() -> None:
    answers, workloads = os.fdopen(os.dup(1), "w"), _workloads()
    os.dup2(2, 1)  # vLLM logs to standard output.
    with _started(sys.argv[1], sys.argv[2:]) as llm:
        engine = workloads.Engine(llm)
        calls: dict[str, Callable[..., object]] = {
            "time_the_worker": lambda: llm.collective_rpc(time_the_worker),
            "run": lambda *workload: engine.run(workloads.Workload(*workload)),
            "limits": lambda: vars(engine.limits()),
            "weights": lambda: vars(engine.weights()),
            "python_milliseconds": lambda adapter: python_milliseconds(llm, adapter),
            "attention_seconds": partial(attention_seconds, llm),
            "vary_token_count": lambda: llm.collective_rpc(vary_token_count),
        }
        for name, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(calls[name](*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
