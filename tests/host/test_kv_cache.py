"""Sizes of the KV cache and of a step."""

from dataclasses import replace

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.host.kv_cache import Demand, Wish, size_cache
from cpu_backend.host.workload import Batch, CacheShape, ModelShape, demand, step_tokens
from tests.host.machines import GIB, gib

DEMAND = Demand(weights=15 * GIB, working=GIB, one_request=2 * GIB, all_requests=256 * GIB)
LLAMA_8B = ModelShape(32, 4096, 14336, 32, 8, 128, 128256, tied_head=False, gated=True)


@pytest.mark.parametrize(
    ("memory", "wish", "size"),
    [
        (gib(64), Wish(), 24),
        (gib(64, 32), Wish(), 8),  # others use half of the RAM
        (gib(64, 19), Wish(), 2),  # half of the rest could not serve one request
        (gib(1024), Wish(), 256),
        (gib(64), Wish(utilization=0.75), 32),
        (gib(64, 32), Wish(utilization=0.75), 16),
        (gib(1024), Wish(utilization=0.75), 256),
        (gib(64), Wish(40 * GIB, "a flag"), 40),
    ],
)
def test_size(memory, wish, size):
    assert size_cache(memory, DEMAND, wish).size == size * GIB


@pytest.mark.parametrize(
    ("memory", "wish", "parts"),
    [
        (gib(64, 17), Wish(), ["18.00 GiB", "15.00 GiB of weights", "17.00 GiB", "Lower --max-m"]),
        (gib(8), Wish(), ["No --max-model-len is short enough", "--quantization cpu_int8"]),
        (gib(64), Wish(50 * GIB, "a flag"), ["a flag asks for 50.00 GiB", "48.00 GiB is left"]),
        (gib(64), Wish(GIB, "a flag"), ["a flag gives", "needs 2.00 GiB", "--max-model-len"]),
        (gib(64), Wish(utilization=0.25), ["utilization 0.25 allows 16.00 GiB", "18.00 GiB"]),
    ],
)
def test_refusals_give_the_numbers_and_the_flags(memory, wish, parts):
    with pytest.raises(Refusal) as refusal:
        size_cache(memory, DEMAND, wish)
    assert [part for part in parts if part not in str(refusal.value)] == []


def test_parameters_match_the_published_count():
    counted = LLAMA_8B.layer_parameters(1) + LLAMA_8B.embedding_parameters
    assert counted == pytest.approx(8_030_261_248, rel=1e-4)


def test_requests_take_whole_blocks_and_one_block_is_set_aside():
    needs = demand(LLAMA_8B, CacheShape(1000, 32, full_layers=2), Batch(64, 4, 100), weights=0)
    assert (needs.one_request, needs.all_requests) == (2 * 5 * 1000, 2 * 17 * 1000)


def test_a_sliding_window_bounds_a_long_request():
    cache = CacheShape(1000, 32, full_layers=0, window_layers=1, window=64)
    assert demand(LLAMA_8B, cache, Batch(64, 4, 100_000), weights=0).one_request == 6 * 1000


@pytest.mark.parametrize(("flops", "tokens"), [(140e9, 64), (1e12, 256), (6.72e12, 1920)])
def test_a_step_takes_a_few_seconds(flops, tokens):
    assert step_tokens(LLAMA_8B, flops) == tokens


def test_only_active_experts_cost_time():
    mixture = replace(LLAMA_8B, experts=64, active_experts=1)
    assert step_tokens(mixture, 1e12) == step_tokens(LLAMA_8B, 1e12)
