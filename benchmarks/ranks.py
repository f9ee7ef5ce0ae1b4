"""Two tensor-parallel ranks on one host: their all-reduce, and decoding against one rank."""

import time
from argparse import Namespace
from functools import partial
from typing import Any

from benchmarks import contest, ours
from benchmarks.workspace import LARGE_MODEL
from cpu_backend.plugin.benchmark import DECODE, Engine

ALL_REDUCE_TARGET, DECODE_TARGET = 5, 0.85
_FLAGS = ["--tensor-parallel-size", "2", "--worker-extension-cls", f"{__name__}.AllReduces"]
_CALLS = 300


class AllReduces:
    """Extends each worker."""

    def all_reduces_per_ms(self: Any, tokens: int, by_gloo: bool) -> float:
        import torch
        from vllm.distributed import get_tp_group

        group, model = get_tp_group(), self.model_config
        x = torch.zeros(tokens, model.get_hidden_size(), dtype=model.dtype)
        gloo = partial(torch.distributed.all_reduce, group=group.cpu_group)
        reduce: Any = gloo if by_gloo else group.device_communicator.all_reduce
        reduce(x)
        began = time.perf_counter()
        for _ in range(_CALLS):
            reduce(x)
        return _CALLS / 1000 / (time.perf_counter() - began)


def _all_reduces(engine: Engine, tokens: int, by_gloo: bool) -> float:
    return min(engine.llm.collective_rpc("all_reduces_per_ms", args=(tokens, by_gloo)))


def _decode(remote: ours.Remote, _: int) -> float:
    return remote.call(Engine.run, DECODE)["decode"]


def measure(options: Namespace) -> dict[str, Any]:
    model, rounds = options.model or LARGE_MODEL, options.rounds
    rows: list[dict[str, Any]] = []
    for weight_format in options.formats:
        flags = ours.FORMATS[weight_format]
        with ours.start(model, [*flags, *_FLAGS]) as two, ours.start(model, flags) as one:
            rows += [] if rows else [_all_reduce_row(two, tokens, rounds) for tokens in (1, 16)]
            case = f"decode tokens/s of two ranks, {weight_format}: one rank"
            sides = partial(_decode, two), partial(_decode, one)
            rows.append(contest.hold(case, DECODE_TARGET, rounds, *sides))
    return {"model": model, "rows": rows}


def _all_reduce_row(remote: ours.Remote, tokens: int, rounds: int) -> dict[str, Any]:
    return contest.hold(
        f"all-reduces/ms of {tokens} token(s): gloo",
        ALL_REDUCE_TARGET,
        rounds,
        lambda _: remote.call(_all_reduces, tokens, False),
        lambda _: remote.call(_all_reduces, tokens, True),
    )
