"""KV caches of 8 bits against one of 16: tokens held, accuracy, and decoding a long context."""

from argparse import Namespace
from functools import partial
from typing import Any

from benchmarks import accuracy, contest, ours
from benchmarks.targets import LONG
from benchmarks.workspace import LARGE_MODEL
from cpu_backend.plugin.benchmark import Engine

DTYPES = ("int8_per_token_head", "fp8_e4m3", "fp8_e5m2")
TARGET, LEAST_TOKENS, MOST_KL = 1, 1.8, 0.01
_FLAGS = (*accuracy.FLAGS, f"--kv-cache-memory-bytes={2 << 30}")


def _tokens(engine: Engine) -> int:
    cache = engine.llm.llm_engine.vllm_config.cache_config
    return cache.num_gpu_blocks * cache.block_size


def _decode(remote: ours.Remote, _: int) -> float:
    """Every round has the same prompt, so only the warm-up has to read it."""
    return remote.call(Engine.run, LONG, 0)["decode"]


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or LARGE_MODEL, []
    expected = accuracy.reference(model)
    for weight_format in options.formats:
        flags = [*ours.FORMATS[weight_format], *_FLAGS]
        with ours.start(model, flags) as plain:
            exact = accuracy.predictions(plain, expected)
            for dtype in options.dtypes:
                with ours.start(model, [*flags, f"--kv-cache-dtype={dtype}"]) as remote:
                    actual = accuracy.predictions(remote, expected)
                    case = f"decode tokens/s after {LONG.prompt_tokens}, {weight_format}, {dtype}"
                    sides = partial(_decode, remote), partial(_decode, plain)
                    row = contest.hold(f"{case}: auto", TARGET, options.rounds, *sides)
                    held = remote.call(_tokens) / plain.call(_tokens)
                kl = [accuracy.divergences(x, actual).mean() for x in (expected["logprobs"], exact)]
                note = (
                    f"{dtype}: {held:.2f}x the tokens (least {LEAST_TOKENS}); KL {kl[0]:.5f} from "
                    f"transformers (most {MOST_KL}, for the best), {kl[1]:.5f} from auto."
                )
                rows.append(row | {"note": note})
    return {"model": model, "rows": rows}
