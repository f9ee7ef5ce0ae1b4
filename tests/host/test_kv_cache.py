"""Sizes of the KV cache and of a step."""

from dataclasses import replace

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.host.cost_model import step_tokens
from cpu_backend.host.kv_cache import CacheRequest, Demand, size_cache
from tests.host.machines import GIB, gib

DEMAND = Demand(weights=15 * GIB, working=GIB, one_request=2 * GIB, all_requests=256 * GIB)


@pytest.mark.parametrize(
    ("memory", "cache_request", "size"),
    [
        (gib(64), CacheRequest(), 24),
        (gib(64, 32), CacheRequest(), 8),  # others use half of the RAM
        (gib(64, 19), CacheRequest(), 2),  # half of the rest could not serve one request
        (gib(1024), CacheRequest(), 256),
        (gib(64), CacheRequest(utilization=0.75), 32),
        (gib(64, 32), CacheRequest(utilization=0.75), 16),
        (gib(1024), CacheRequest(utilization=0.75), 256),
        (gib(64), CacheRequest(40 * GIB, "a flag"), 40),
    ],
)
def test_size(memory, cache_request, size):
    assert size_cache(memory, DEMAND, cache_request).size == size * GIB


@pytest.mark.parametrize(
    ("memory", "cache_request", "parts"),
    [
        (
            gib(64, 17),
            CacheRequest(),
            ["18.00 GiB", "15.00 GiB of weights", "17.00 GiB", "Lower --max-m"],
        ),
        (gib(8), CacheRequest(), ["No --max-model-len is short enough", "--quantization cpu_int8"]),
        (
            gib(64),
            CacheRequest(50 * GIB, "a flag"),
            ["a flag asks for 50.00 GiB", "48.00 GiB is left"],
        ),
        (
            gib(64),
            CacheRequest(GIB, "a flag"),
            ["a flag gives", "needs 2.00 GiB", "--max-model-len"],
        ),
        (
            gib(64),
            CacheRequest(utilization=0.25),
            ["utilization 0.25 allows 16.00 GiB", "18.00 GiB"],
        ),
    ],
)
def test_refusals_give_the_numbers_and_the_flags(memory, cache_request, parts):
    with pytest.raises(Refusal) as refusal:
        size_cache(memory, DEMAND, cache_request)
    assert [part for part in parts if part not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("part", "words"),
    [("adapters", "60.00 GiB of LoRA adapters.*--max-loras"), ("media", "images.*--mm-processor")],
)
def test_a_refusal_names_the_part_that_can_shrink(part, words):
    with pytest.raises(Refusal, match=words):
        size_cache(gib(64), replace(DEMAND, **{part: 60 * GIB}), CacheRequest())


def test_a_model_without_a_cache_gets_none_whatever_is_asked():
    encoder = replace(DEMAND, one_request=0, all_requests=0)
    assert size_cache(gib(64), encoder, CacheRequest(50 * GIB, "a flag")).size == 0


@pytest.mark.parametrize(("flops", "tokens"), [(140e9, 64), (1e12, 256), (6.72e12, 1920)])
def test_a_step_takes_a_few_seconds(flops, tokens):
    assert step_tokens(6_979_321_856, flops) == tokens
