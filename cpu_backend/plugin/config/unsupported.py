"""Every model kind and option that cpu-backend cannot run yet, refused before anything loads."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.plugin.config import spec_decode_checks
from cpu_backend.plugin.distributed import executors
from cpu_backend.plugin.layers.attention import BYTE_CACHES
from cpu_backend.plugin.quantization import methods
from cpu_backend.plugin.runner import inductor

# The others register GPU memory, or look inside the pages of the cache.
_FILE_CONNECTORS = ("ExampleConnector",)
# Its indexer fails to be built before any attention layer is, and transformers' would be ignored.
_SPARSE_ATTENTION_KEYS = ("index_topk", "indexer_budget")
_DEVICE_LOAD_FORMATS = (
    "fastsafetensors",
    "instanttensor",
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "tensorizer",
)


def refuse(config: VllmConfig) -> None:
    """Raise one Refusal that lists all that is wrong, so that one correction is enough."""
    if config.model_config is None:
        return
    if config.model_config.quantization is not None:
        methods.require_ours(config.model_config.quantization)
    problems = [
        *_model_problems(config.model_config),
        *_loading_problems(config),
        *_feature_problems(config),
        *_combination_problems(config),
        *_cache_problems(config),
        *_parallel_problems(config),
        *_gpu_problems(config),
        *inductor.problems(config),
        *spec_decode_checks.problems(config),
    ]
    if problems:
        raise Refusal("\n".join(problems))


def _model_problems(model: ModelConfig) -> Iterator[str]:
    if model.is_diffusion:
        yield (
            f"{model.model} ({model.architecture}) is a diffusion model, which cpu-backend cannot "
            "run. Choose another model."
        )
    if any(getattr(model.hf_text_config, key, None) for key in _SPARSE_ATTENTION_KEYS):
        yield (
            "This model uses sparse attention, which cpu-backend has no kernel for. "
            "Choose another model."
        )
    repacks = model.quantization == methods.Repacked.name
    if repacks and not methods.checkpoint_scheme(model):
        yield f"{model.model} has no quantized weights to repack. Remove --quantization."
    if str(model.dtype) not in ("torch.float32", "torch.bfloat16", "torch.float16"):
        yield f"cpu-backend has no kernels for {model.dtype}. Use --dtype auto."


def _loading_problems(config: VllmConfig) -> Iterator[str]:
    scheme, load_format = (
        methods.checkpoint_scheme(config.model_config),
        config.load_config.load_format,
    )
    if scheme and scheme.method == "GGUF" and load_format not in ("auto", "dummy"):
        yield f"A GGUF file is known by its first bytes. Remove --load-format {load_format}."


def _feature_problems(config: VllmConfig) -> Iterator[str]:
    model, transfer = config.model_config, config.kv_transfer_config
    features = (
        ("sharing weights with peers", "--model-share-config", config.model_share_config),
        ("vLLM's online quantization", "--quantization-config", model.quantization_config),
        ("KV checksums", "enable_kv_checksum", transfer and transfer.enable_kv_checksum),
        (
            "process checkpoints",
            "--checkpoint-prepare-on-startup",
            model.checkpoint_prepare_on_startup,
        ),
        (
            "keeping some weights through a level 2 sleep",
            "--sleep-preserve-parameter-names",
            model.sleep_preserve_parameter_names,
        ),
        ("bidirectional decoders", "use_non_causal", config.attention_config.use_non_causal),
        ("watermarking", "--watermark-config", config.watermark_config),
        ("weight updates", "--weight-transfer-config", config.weight_transfer_config),
        ("ReplaySSM", "--use-replayssm", config.cache_config.use_replayssm),
        ("encoder-cache transfer", "--ec-transfer-config", config.ec_transfer_config),
        ("fast prefill", "--kv-sharing-fast-prefill", config.cache_config.kv_sharing_fast_prefill),
    )
    for feature, option, requested in features:
        if requested:
            yield f"cpu-backend does not support {feature} yet. Remove {option}."


def drafting_obstacles(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    obstacles = [
        (model.runner_type != "generate", "a pooling model"),
        (model.is_encoder_decoder, "an encoder-decoder model"),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism"),
        (parallel.distributed_executor_backend == "external_launcher", "external_launcher"),
        (parallel.use_ubatching, "--enable-dbo"),
        (config.kv_transfer_config, "KV transfer"),
        (inductor.wanted(config), "the inductor backend"),
        (model.return_sampling_mask, "--return-sampling-mask"),
        (config.scheduler_config.max_num_batched_tokens < 2, "steps of one token"),
    ]
    return [name for present, name in obstacles if present]


def _combination_problems(config: VllmConfig) -> Iterator[str]:
    model, parallel, lora = config.model_config, config.parallel_config, config.lora_config
    experts, latent = (model.is_moe, "experts"), (model.use_mla, "latent attention")
    states = (model.is_hybrid or model.is_attention_free, "recurrent layers")
    invariance = (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT")
    own_inputs = [  # These give the model more than token ids, or take more than logits.
        (model.is_multimodal_model or model.is_encoder_decoder, "a multimodal model"),
        (model.runner_type != "generate", "a pooling model"),
        (config.lora_config, "LoRA"),
    ]
    embeddings = (model.enable_prompt_embeds, "--enable-prompt-embeds")
    encoders = (model.is_encoder_decoder or model.attn_type == "encoder_only", "an encoder")
    overlap = [
        *own_inputs,
        embeddings,
        invariance,
        states,
        (parallel.tensor_parallel_size == 1, "--tensor-parallel-size 1, which has no collectives"),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism"),
        (config.kv_transfer_config, "KV transfer"),
        (inductor.wanted(config), "the inductor backend"),
    ]
    speculation = [(True, name) for name in drafting_obstacles(config)]
    for option, requested, obstacles in (
        ("--speculative-config", config.speculative_config, speculation),
        ("--enable-prompt-embeds", model.enable_prompt_embeds, [encoders]),
        ("--fully-sharded-loras", lora and lora.fully_sharded_loras, [experts]),
        ("--enable-moe-shared-loras", lora and lora.enable_moe_shared_loras, [experts]),
        ("--enable-dbo", parallel.use_ubatching, overlap),
        (
            "--compilation-config",
            inductor.wanted(config),
            [*own_inputs, embeddings, experts, latent, states, invariance],
        ),
        ("--kv-transfer-config", config.kv_transfer_config, [latent, states]),
    ):
        if requested and (found := [name for present, name in obstacles if present]):
            yield f"cpu-backend cannot combine {option} with {' or '.join(found)}. Remove {option}."


def _cache_problems(config: VllmConfig) -> Iterator[str]:
    cache, transfer = config.cache_config, config.kv_transfer_config
    own = transfer and transfer.kv_connector_module_path
    if transfer and not own and transfer.kv_connector not in _FILE_CONNECTORS:
        yield (
            f"The KV connector {transfer.kv_connector} is not supported. Use "
            f"{_FILE_CONNECTORS[0]}, or one of your own that copies whole blocks."
        )
    is_on_disk = settings.prefix_cache_size()
    launched = config.parallel_config.distributed_executor_backend == "external_launcher"
    for present, option in ((transfer, "--kv-transfer-config"), (launched, "external_launcher")):
        if is_on_disk and present:
            yield f"{settings.PREFIX_CACHE_SIZE} cannot be combined with {option}. Unset it."
    if is_on_disk and not cache.prefix_caching_hash_algo.startswith("sha256"):
        yield (
            f"{settings.PREFIX_CACHE_SIZE} needs hashes that last and cannot collide. Remove "
            f"--prefix-caching-hash-algo {cache.prefix_caching_hash_algo}."
        )
    model_dtype = str(config.model_config.dtype).removeprefix("torch.")
    if cache.cache_dtype not in ("auto", model_dtype, *BYTE_CACHES):
        yield (
            f"--kv-cache-dtype {cache.cache_dtype} is not supported. Use auto, which is the "
            f"model's {model_dtype}, or one of {', '.join(BYTE_CACHES)}."
        )


def _parallel_problems(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    yield from executors.problems(config)
    features = (
        ("more than two micro-batches", "--ubatch-size", parallel.ubatch_size > 2),
        ("fault tolerance", "--enable-fault-tolerance", parallel.enable_fault_tolerance),
        ("sequence parallelism", "--enable-hc-sp", parallel.enable_hc_sp),
        ("elastic expert parallelism", "--enable-elastic-ep", parallel.enable_elastic_ep),
        (
            "context parallelism",
            "--decode-context-parallel-size and --prefill-context-parallel-size",
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        ),
    )
    for feature, option, requested in features:
        if requested:
            yield f"cpu-backend does not support {feature} yet. Remove {option}."


def _gpu_problems(config: VllmConfig) -> Iterator[str]:
    backend = config.attention_config.backend
    if backend is not None and backend.name != "CPU_ATTN":
        yield (
            f"--attention-backend {backend.name} is not available: cpu-backend brings its own "
            "attention kernel. Remove the flag."
        )
    media = config.model_config.multimodal_config
    gpu_kernels = {
        "backend_per_kind": config.attention_config.backend_per_kind,
        "--mm-encoder-attn-dtype": media and media.mm_encoder_attn_dtype,
    }
    for option, value in gpu_kernels.items():
        if value:
            yield f"{option} is for GPUs, and cpu-backend has its own attention kernel. Remove it."
    if (load_format := config.load_config.load_format) in _DEVICE_LOAD_FORMATS:
        yield (
            f"--load-format {load_format} is not supported: cpu-backend repacks weights as it "
            "reads them from an ordinary checkpoint. Use --load-format auto."
        )
    offload = config.offload_config
    gpu_options = {
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--kv-offloading-size": config.cache_config.kv_offloading_size,
        "--numa-bind": config.parallel_config.numa_bind,
        "--enable-extensible-kv-cache": config.cache_config.enable_extensible_kv_cache,
        "hisparse_config": config.attention_config.hisparse_config,
    }
    for option, value in gpu_options.items():
        if value:
            yield f"{option} is for GPUs, and cpu-backend places all memory itself. Remove it."
