"""One test for each patch in compat/patches.py. When one fails, vLLM has changed: drop it."""

import dataclasses
import importlib
import inspect
import runpy
from types import SimpleNamespace

import psutil
import pytest
import torch
from vllm import envs
from vllm.config import SchedulerConfig, VllmConfig
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.platforms import Platform
from vllm.v1.worker import utils
from vllm.v1.worker.cpu.attn_utils import init_kv_cache

from cpu_backend.errors import Refusal
from cpu_backend.plugin.compat import log_filters, patches
from cpu_backend.plugin.compat.patching import Patch, instead


def test_every_patch_finds_its_target():
    groups = [each for each in vars(patches).values() if isinstance(each, tuple)]
    table = [patch for group in groups for patch in group]
    assert len({patch.locate() for patch in table}) == len(table) > 0


def test_a_missing_target_stops_the_start_unless_the_patch_is_optional():
    moved = Patch("vllm.config:VllmConfig.moved", instead(None), "No reason.")
    with pytest.raises(Refusal, match=r"lacks vllm\.config:VllmConfig\.moved"):
        moved.apply()
    with patches.applied((dataclasses.replace(moved, required=False),)):
        assert not hasattr(VllmConfig, "moved")


def test_vllm_still_cannot_parse_a_fractional_kv_space(monkeypatch):
    patches.install(patches.ENGINE)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    unpatched = runpy.run_path(envs.__file__)["environment_variables"]
    with pytest.raises(ValueError, match=r"0\.5"):
        unpatched["VLLM_CPU_KVCACHE_SPACE"]()
    assert envs.environment_variables["VLLM_CPU_KVCACHE_SPACE"]() is None


def test_platforms_still_have_no_say_in_the_default_step():
    fields = [field.name for field in dataclasses.fields(SchedulerConfig)]
    assert not [name for name in fields if "user_specified" in name]
    assert not [name for name in dir(Platform) if "batch_default" in name or "batched" in name]


def test_vllm_still_commits_the_whole_kv_cache():
    size = 256 << 20

    def growth():
        before = psutil.Process().memory_info().rss
        cache = utils._allocate_kv_cache_buffer(size, torch.device("cpu"))
        assert cache.nbytes == size
        return psutil.Process().memory_info().rss - before

    with patches.applied(patches.UNCOMMITTED_KV_CACHE):
        assert growth() < size / 8
    assert growth() > size / 2
    assert "allocate" not in inspect.signature(init_kv_cache).parameters


def test_vllm_still_lets_tokens_without_embeddings_through():
    from vllm.renderers.base import BaseRenderer

    assert "tokenizer.max_token_id" in inspect.getsource(BaseRenderer.validate_token_ids)


def test_vllm_still_says_nothing_of_gguf():
    from vllm.config import model
    from vllm.engine import arg_utils

    assert not any("gguf" in inspect.getsource(each).lower() for each in (model, arg_utils))


def test_batch_invariance_still_puts_triton_into_pytorchs_ops_on_any_platform():
    from vllm.model_executor.determinism.batch_invariant import enable_batch_invariant_mode

    assert '\n    _batch_invariant_LIB.impl("aten::mean.dim"' in inspect.getsource(
        enable_batch_invariant_mode
    )


def test_vllm_still_names_gloo_itself_for_each_group():
    assert 'backend="gloo"' in inspect.getsource(GroupCoordinator.__init__)


def test_vllms_queues_still_have_no_settings():
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.v1.executor.multiproc_executor import WorkerProc

    assert "MessageQueue(1, 1)" in inspect.getsource(WorkerProc)
    assert "busy_loop_s: float = 1" in inspect.getsource(shm_broadcast)


def test_the_offline_engine_still_does_not_load_an_adapter_on_arrival():
    from vllm.v1.engine.llm_engine import LLMEngine

    assert "add_lora" not in inspect.getsource(LLMEngine.add_request)


def test_the_ray_executor_still_names_its_worker_and_its_cluster_itself():
    from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

    source = inspect.getsource(RayExecutorV2._init_executor)
    assert "ray.remote(RayWorkerProc)" in source and "initialize_ray_cluster(" in source


def test_a_queue_still_keeps_its_file_until_it_is_collected():
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    assert "unlink" not in inspect.getsource(MessageQueue)


def test_a_lone_rank_still_gets_a_lock_between_processes():
    from vllm.v1.executor import uniproc_executor

    assert "from multiprocessing import Lock" in inspect.getsource(uniproc_executor)


def test_an_idle_engine_still_waits_without_a_time_limit():
    from vllm.v1.engine.core import EngineCoreProc

    wait = inspect.getsource(inspect.unwrap(EngineCoreProc._process_input_queue))
    assert "input_queue.get(block=block)" in wait


def test_vllm_still_spawns_after_a_question_about_gpus():
    from vllm.utils import system_utils

    assert "cuda_is_in_bad_fork()" in inspect.getsource(system_utils._maybe_force_spawn)


def test_vllm_still_refuses_speculation_to_standalone_runners():
    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    assert '"speculative decoding"' in inspect.getsource(inspect.unwrap(lacking))


def test_vllm_still_wants_room_for_all_drafts_with_lora():
    from vllm.config import lora

    assert "decreasing num_speculative_tokens" in inspect.getsource(lora)


def test_vllm_still_refuses_a_beam_search_with_allowed_tokens_beside_drafts():
    from vllm.sampling_params import BeamSearchParams, SamplingParams

    patches.install(patches.ENGINE)
    model = SimpleNamespace(is_diffusion=False)
    config, params = SimpleNamespace(speculative_config=True, model_config=model), SamplingParams()
    beams = BeamSearchParams(2, 4, allowed_token_ids=[5, 6])
    with pytest.raises(ValueError, match="speculative"):
        inspect.unwrap(BeamSearchParams.configure_logprobs)(beams, params, config)
    beams.configure_logprobs(params, config)
    assert params.logprob_token_ids == [5, 6]


def test_vllm_still_narrows_a_pooling_model_to_float16():
    from vllm.config.model import _resolve_auto_dtype

    assert _resolve_auto_dtype("bert", torch.float32, is_pooling_model=True) == torch.float16


def test_a_runner_still_cannot_fail_one_request():
    from vllm.v1.outputs import ModelRunnerOutput

    names = [field.name for field in dataclasses.fields(ModelRunnerOutput)]
    assert not [name for name in names if "error" in name or "fail" in name]


def test_the_offline_engine_still_drops_a_requests_error():
    from vllm.v1.engine.output_processor import OutputProcessor

    source = inspect.getsource(inspect.unwrap(OutputProcessor.process_outputs))
    assert "if error is not None and req_state.queue is not None" in source
    assert "request_error = None" in source


def test_a_step_still_has_one_table_of_logprobs():
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    assert "packed_logprobs" in EngineCoreOutputs.__struct_fields__
    assert "new_logprobs" not in EngineCoreOutput.__struct_fields__


def test_vllms_model_hooks_still_choose_triton_and_read_a_key_that_is_gone():
    from vllm.model_executor.models import config

    assert "is_cpu" not in inspect.getsource(config.Gemma4Config)
    assert "if config.position_embedding_type ==" in inspect.getsource(
        config.JinaRobertaModelConfig
    )


def test_vllm_still_lists_every_architecture_in_its_error():
    from vllm.model_executor.models import registry

    assert "Supported architectures: {all_supported_archs}" in inspect.getsource(registry)


def test_vllms_lora_for_experts_still_needs_a_kernel_of_its_own():
    from vllm.lora.layers import FusedMoEWithLoRA

    assert "moe_kernel.supports_lora()" in inspect.getsource(FusedMoEWithLoRA.__init__)


def test_vllms_model_hooks_still_read_keys_without_asking():
    from vllm.model_executor.models import config

    assert "assert config.activation_function in" in inspect.getsource(config.NomicBertModelConfig)


def test_vllm_still_refuses_tensors_in_shared_memory_to_a_forked_engine():
    assert "torch_shm is known to fail without" in inspect.getsource(VllmConfig)


@pytest.mark.parametrize(("module", "parts"), (log_filters.DROPPED | log_filters.DEMOTED).items())
def test_vllm_still_logs_what_we_drop(module, parts):
    source = inspect.getsource(importlib.import_module(module))
    assert [part for part in parts if part not in source] == []
