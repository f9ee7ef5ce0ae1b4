"""Which drafter is chosen, before any weight is read."""

from dataclasses import replace

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.host.kv_cache import CacheRequest, Demand, spares_drafter
from cpu_backend.host.machine import Memory
from cpu_backend.plugin.config import draft
from cpu_backend.plugin.config.memory_plan import MemoryPlan
from tests.plugin.test_refusals import configure

GIB = 2**30
LARGE = {"num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 512, "dtype": "bfloat16"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "copy"),
        ({"enable_lora": True, "max_num_batched_tokens": 256, "max_num_seqs": 256}, "copy"),
        ({"hf": {**LARGE, "num_hidden_layers": 1}}, "ngram"),
        ({"quantization": "cpu_int8"}, "ngram"),
        ({"speculative_config": NGRAM}, "ngram"),
        ({"enforce_eager": True}, None),
        ({"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}, None),
    ],
)
def test_the_choice(tmp_path, options, kind):
    config = configure(tmp_path, **{"hf": LARGE, **options})
    demand = MemoryPlan.read(config).demand
    assert draft.kind(config) == kind
    assert demand.drafter / demand.weights == pytest.approx(0.27 * (kind == "copy"), abs=0.01)
    assert (config.num_lookahead_tokens > 0) == (kind == "copy")


@pytest.mark.parametrize("off", ["0", ' "Off"\r'])
def test_the_variable_turns_off_only_the_default(tmp_path, monkeypatch, off):
    monkeypatch.setenv("CPU_BACKEND_SPECULATION", off)
    assert configure(tmp_path).speculative_config is None
    assert configure(tmp_path, speculative_config=dict(NGRAM)).num_speculative_tokens == 2
    monkeypatch.setenv("CPU_BACKEND_SPECULATION", "ngram")
    with pytest.raises(Refusal, match="neither on nor off"):
        configure(tmp_path)


def test_no_copy_is_planned_without_room_to_spare(tmp_path):
    from cpu_backend.plugin.config import resources

    needs = MemoryPlan.read(configure(tmp_path, hf=LARGE)).demand
    share = (needs.fixed + needs.one_request + needs.drafter // 2) / resources.total_memory()
    config = configure(tmp_path, hf=LARGE, gpu_memory_utilization=share)
    assert draft.kind(config) == "ngram"
    assert MemoryPlan.read(config).demand.drafter == 0


def test_room_to_spare_is_the_drafter_again_beside_the_cache_that_was_asked_for():
    demand = Demand(8 * GIB, GIB, one_request=GIB, all_requests=99 * GIB, drafter=2 * GIB)
    memory = Memory(total=32 * GIB, available=14 * GIB)
    assert spares_drafter(memory, demand, CacheRequest())
    assert not spares_drafter(replace(memory, available=14 * GIB - 1), demand, CacheRequest())
    assert not spares_drafter(memory, demand, CacheRequest(2 * GIB))
