"""Every change that we make to vLLM and PyTorch, besides the stubs in cuda_stubs.py.

Each has a test in tests/plugin or tests/server that fails once the patch is needless. The modules
beside this one hold the wrappers. They import vLLM only inside functions, because the first patch
is applied while vLLM is still importing itself.
"""

import threading

from cpu_backend.plugin.compat import (
    command_line,
    distributed,
    engine,
    gguf_models,
    loading,
    lora,
    outputs,
    requests,
    scheduling,
    server,
)
from cpu_backend.plugin.compat.patching import Patch, applied, around, install, instead
from cpu_backend.plugin.distributed import loopback

__all__ = ["applied", "install"]

_QUEUES = "vllm.distributed.device_communicators.shm_broadcast"

# These groups are installed for good.

EARLY = (
    Patch(
        "vllm.utils.import_utils:has_triton_kernels",
        instead(lambda: False),
        "vLLM imports its own copy of these GPU kernels, and logs errors if Triton is absent.",
        required=False,
    ),
    Patch(
        "vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args",
        around(command_line.parse_and_check),
        "vLLM ignores `--config=FILE`. The platform's hook sees a subcommand's parser, but "
        "neither the command line nor the result.",
    ),
    Patch(
        "vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file",
        around(command_line.read_config_file),
        "`vllm serve` ignores every `false` in the file of --config.",
    ),
)

ENGINE = (
    Patch(
        "vllm.envs:environment_variables",
        engine.without_cpu_variables,
        "vLLM's getters crash on VLLM_CPU_* values that we accept, such as a KV space of 0.5, and "
        "its executor would bind the threads that we place.",
    ),
    Patch(
        "vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args",
        around(engine.note_default_step),
        "The default step is sized for a GPU. Platform hooks see it only once it is filled in, "
        "when a user's choice can no longer be told from it.",
    ),
    Patch(
        "vllm.config.model:DEFAULT_RENDERER_NUM_WORKERS",
        instead(2),
        "Each of vLLM's four holds a copy of the tokenizer, though one keeps up with a CPU. The "
        "second serves the others while a request is slow to prepare.",
        required=False,
    ),
    Patch(
        "vllm.config.model:ModelConfig.verify_with_parallel_config",
        around(engine.spawn_for_shared_tensors),
        "vLLM refuses `--mm-tensor-ipc torch_shm` to a forked engine, before any platform hook.",
    ),
    Patch(
        "vllm.v1.engine.core:EngineCoreProc._process_input_queue",
        around(engine.take_inputs_wakefully),
        "An idle engine waits without a time limit, and sleeps through a SIGTERM that comes just "
        "before the wait. That is common where it shares a core with the client that stops it.",
    ),
    Patch(
        "vllm.config:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
        around(engine.allow_our_features),
        "vLLM refuses speculation, prompt embeddings and logits processors to every runner derived "
        "from its standalone one, and asks no platform.",
    ),
    Patch(
        "vllm.config:LoRAConfig.verify_with_speculative_config",
        instead(lambda *_: None),
        "With LoRA, vLLM wants a step to hold the most drafts of every request at once, for the "
        "sake of buffers that we do not have.",
    ),
    Patch(
        "vllm.sampling_params:BeamSearchParams.configure_logprobs",
        around(requests.allow_beams_beside_drafts),
        "vLLM refuses a beam search with allowed_token_ids if anything drafts, for a limit of its "
        "own sampler.",
    ),
    Patch(
        "vllm.config:VllmConfig.try_verify_and_update_config",
        around(engine.keep_attention_backend),
        "Some models' hooks choose a GPU's attention backend, before the platform's hooks can "
        "tell that from a user's choice.",
    ),
    Patch(
        "vllm.model_executor.models.config:JinaRobertaModelConfig.verify_and_update_model_config",
        around(loading.default_to_absolute_positions),
        "XLM-RoBERTa's hook reads a key that transformers 5 no longer writes.",
    ),
    Patch(
        "vllm.model_executor.models.registry:_ModelRegistry._raise_for_unsupported",
        around(loading.refuse_architecture),
        "The error for an unknown architecture lists all known ones, in a line of 12 KB.",
    ),
    Patch(
        "vllm.config.model:_get_and_verify_dtype",
        around(engine.keep_pooling_in_float32),
        "Under `--dtype auto`, vLLM narrows a pooling model to float16 whenever the platform has "
        "that dtype at all, and the model's sums can leave its range.",
    ),
    Patch(
        "vllm.engine.arg_utils:EngineArgs.create_engine_config",
        around(loading.choose_definition),
        "vLLM turns to transformers' definition of a model only if it has none of its own, even if "
        "its own needs a GPU, or keys that transformers does not save.",
    ),
    Patch(
        "vllm.config.model:ModelConfig.__post_init__",
        around(gguf_models.describe_first),
        "vLLM knows no GGUF. A config parser would not serve, since vLLM also looks for the "
        "tokenizer, the stop tokens and the pooler in the model's folder.",
    ),
    Patch(
        "vllm.engine.arg_utils:maybe_override_with_speculators",
        around(gguf_models.skip_speculators),
        "Before that, vLLM asks the hub for the config.json of REPO:Q4_K_M.",
    ),
    Patch(
        "vllm.engine.arg_utils:get_model_path",
        around(gguf_models.keep_name_offline),
        "And under HF_HUB_OFFLINE, it looks for a repository of that name in the cache.",
    ),
    Patch(
        "vllm.engine.arg_utils:EngineArgs.create_model_config",
        around(loading.explain_model_config),
        "Before the platform is asked, a key that config.json lacks is a bare AttributeError, and "
        "a model that only GPUs have is blamed on --runner.",
    ),
    Patch(
        "vllm.config.model:get_config",
        around(loading.complete_config),
        "--hf-overrides loses a model's rope base, and no hook sees the config before and after. "
        "vLLM also misses quantization settings in a file of their own, and would load gpt-oss's "
        "MXFP4 into the layout of a GPU's kernel.",
    ),
    Patch(
        "vllm.config.model:ModelConfig._apply_dict_overrides",
        around(loading.keep_rope_under_dict_overrides),
        "Overrides that are dictionaries lose the rope base too, in another place.",
    ),
    Patch(
        "vllm.config.model:checkpoint_has_lm_head",
        around(loading.find_head_in_chosen_files),
        "vLLM unties a head if any file in the folder has one, even a file that is not loaded.",
    ),
    Patch(
        f"{_QUEUES}:MessageQueue.__init__",
        around(distributed.make_small_queue),
        "Each queue between processes takes up to 240 MiB of /dev/shm, and has no setting.",
    ),
    Patch(
        f"{_QUEUES}:SpinCondition.__init__",
        around(distributed.make_sleeping_reader),
        "A queue's readers spin for a second after every message, on the cores that compute.",
        required=False,
    ),
    Patch(
        f"{_QUEUES}:MessageQueue.wait_until_ready",
        around(distributed.unlink_when_ready),
        "A killed writer leaves its queue's file in /dev/shm.",
        required=False,
    ),
    Patch(
        "vllm.v1.executor.uniproc_executor:Lock",
        instead(threading.Lock),
        "Even a lone rank gets a lock between processes, which is a file in /dev/shm.",
        required=False,
    ),
    Patch(
        "vllm.utils.system_utils:cuda_is_in_bad_fork",
        instead(lambda: False),
        "Once anything has asked PyTorch for a GPU, a forked engine would spawn its workers. That "
        "costs an import, and breaks a script with no main guard.",
    ),
    Patch(
        "vllm.distributed.utils:TCPStore",
        instead(loopback.tcp_store),
        "Replicas meet at a store whose host is loopback, but which listens on every interface.",
    ),
    Patch(
        "vllm.distributed.kv_events:ZmqEventPublisher._is_bind_endpoint",
        around(distributed.listens_on),
        "The publisher of KV events listens on every interface or, given a host, connects to it.",
    ),
    Patch(
        "vllm.config:SchedulerConfig.get_scheduler_cls",
        around(scheduling.extend_scheduler),
        "Fair steps, and requests that fail alone, need our scheduler. `scheduler_cls` holds only "
        "one class, which the user or the model may have named already.",
    ),
    Patch(
        "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
        around(outputs.report_errors_offline),
        "`vllm.LLM` drops a failed request's message, and raises an AssertionError over the whole "
        "batch if the request pools.",
    ),
    Patch(
        "vllm.v1.engine.logprobs:LogprobsProcessor.update_from_output",
        around(outputs.unpack_logprobs),
        "vLLM expects one table for a step, so a request for all log-probabilities would slow all.",
    ),
    Patch(
        "vllm.v1.engine.input_processor:InputProcessor._validate_model_input",
        around(requests.check_prompt),
        "vLLM accepts prompt embeddings of any width and, for a multimodal model, tokens that have "
        "no embedding. Both end the engine. The platform's own check is not told the model.",
    ),
)

DISK_CACHE = (
    Patch(
        "vllm.v1.engine.core:EngineCore.preprocess_add_request",
        around(scheduling.let_scheduler_call_ranks),
        "A scheduler cannot ask the ranks what they have on disk. A KV connector could, but would "
        "report a damaged block only after a step had read it.",
    ),
)

LORA = (
    Patch(
        "vllm.lora.utils:_all_lora_classes",
        lora.with_our_experts,
        "vLLM's layer for LoRA on experts needs a GPU's kernel, and the list has no hook.",
    ),
    Patch(
        "vllm.v1.engine.core:EngineCore.add_request",
        around(lora.admit_request),
        "vLLM knows an adapter by its id and path, though the files there may change. A scheduler "
        "class could not bind a request to one version, since it cannot call the workers.",
    ),
    Patch(
        "vllm.v1.engine.llm_engine:LLMEngine.add_request",
        around(lora.load_on_arrival),
        "`vllm.LLM` reads an adapter in the middle of a step, where a fault ends the engine.",
    ),
    Patch(
        "vllm.v1.engine.async_llm:create_dp_lora_manager",
        around(lora.create_early_loader),
        "The engine's core can tell a server's client that its adapter failed, but not why.",
    ),
)

_CHECK_FAN_OUT = (
    "One request may ask for any number of results. Every route begins by checking the model's "
    "name; middleware would see only the raw body, and the platform's hook one prompt at a time."
)
SERVER = (
    Patch(
        "vllm.entrypoints.serve.engine.serving:BaseServing._check_model",
        around(server.bound_fan_out),
        _CHECK_FAN_OUT,
    ),
    Patch(
        "vllm.entrypoints.pooling.base.serving:PoolingBaseServing._check_model",
        around(server.bound_fan_out),
        _CHECK_FAN_OUT,
    ),
    Patch(
        "vllm.v1.engine.async_llm:AsyncLLM.scale_elastic_ep",
        instead(server.refuse_scaling),
        "/scale_elastic_ep makes metrics for any number of engines before it finds that it cannot.",
    ),
    Patch(
        "vllm.entrypoints.launchers.launcher:NoSignalServer.serve",
        around(server.run_beside_the_engine),
        "A server whose engine has died stops with status 0, so nothing restarts it. And no hook "
        "runs in the server's process alone, once the engine has been forked from it.",
    ),
    Patch(
        "vllm.v1.engine.async_llm:AsyncLLM.check_admission",
        around(server.refuse_while_asleep),
        "A request to a sleeping server waits for ever. Middleware cannot tell which routes need "
        "the model.",
    ),
    Patch(
        "vllm.entrypoints.launchers.launcher:bind_server_socket",
        around(server.keep_socket_from_engines),
        "The server binds its port before the engine is forked. As it stops, it looks for whoever "
        "else has the port, and fails if that process ends meanwhile.",
    ),
    Patch(
        "vllm.entrypoints.launchers.launcher:set_ulimit",
        around(server.raise_file_limit),
        "Under a hard limit below 65,535 files, vLLM warns and does not raise the soft one.",
        required=False,
    ),
    Patch(
        "vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
        around(server.fail_with_a_headless_engine),
        "With --headless too, the status is 0 once the engine has died.",
    ),
)

# These groups are applied within a scope.

UNCOMMITTED_KV_CACHE = (
    Patch(
        "vllm.v1.worker.utils:_allocate_kv_cache_buffer",
        instead(engine.allocate_uncommitted),
        "vLLM fills the whole cache with zeros, and its CPU runner takes no other allocator.",
    ),
)

_UNTOLD = "vLLM does not tell a tensor that a model drops on purpose from one that it cannot place."
DECLINED_TENSORS = (
    Patch(
        "vllm.model_executor.models.utils:WeightsMapper.apply",
        around(loading.note_unmapped),
        _UNTOLD,
    ),
    Patch(
        "vllm.model_executor.models.utils:AutoWeightsLoader._load_module",
        around(loading.note_ignored),
        _UNTOLD,
    ),
)

PROCESS_GROUPS = (
    Patch(
        "torch.distributed:new_group",
        around(distributed.share_one_connection),
        "vLLM makes a dozen gloo groups even for one rank, and names their backend itself. Each "
        "has a thread that wakes 100 times a second and preempts the kernels' threads.",
    ),
    Patch(
        "vllm.model_executor.determinism.batch_invariant:init_batch_invariance",
        instead(lambda: None),
        "Under VLLM_BATCH_INVARIANT, vLLM would replace PyTorch's CPU ops by Triton kernels.",
    ),
)

LOOPBACK_RENDEZVOUS = (
    Patch(
        "torch.distributed.rendezvous:TCPStore",
        instead(loopback.tcp_store),
        "PyTorch's store listens on every interface, even when its host is loopback.",
    ),
)

RAY_ON_CPUS = (
    Patch(
        "vllm.v1.executor.ray_executor_v2:RayWorkerProc",
        lambda _, worker_class, reserve: worker_class,
        "The executor names its workers' class itself, and that looks for accelerators.",
    ),
    Patch(
        "vllm.v1.executor.ray_executor_v2:initialize_ray_cluster",
        lambda _, worker_class, reserve: reserve,
        "The executor reserves one device for a rank, where a rank needs many CPUs.",
    ),
)
