"""Every model kind and option that cpu-backend cannot run yet, refused before anything loads."""

from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from cpu_backend.errors import Refusal
from cpu_backend.kernels.attention import BLOCK_MULTIPLE
from cpu_backend.plugin import compilation, quantization

_OTHER_MODEL = "Choose a dense text decoder, such as Llama, Qwen3, Gemma 3 or GPT-2."
_DEVICE_LOAD_FORMATS = (
    "fastsafetensors",
    "instanttensor",
    "ipc_cache",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)


def refuse(config: VllmConfig) -> None:
    """Raise one Refusal that lists all that is wrong, so that one correction is enough."""
    if config.model_config is None:
        return
    if config.model_config.quantization is not None:
        quantization.require_ours(config.model_config.quantization)
    problems = [
        *_model_problems(config.model_config),
        *_feature_problems(config),
        *_cache_problems(config),
        *_parallel_problems(config),
        *_gpu_problems(config),
        *compilation.problems(config),
    ]
    if problems:
        raise Refusal("\n".join(problems))


def _model_problems(model: ModelConfig) -> Iterator[str]:
    kinds = {
        "a mixture-of-experts (MoE) model": model.is_moe,
        "a model with multi-head latent attention (MLA)": model.use_mla,
        "a state-space or hybrid model": (
            model.is_hybrid or model.is_attention_free or model.has_inner_state
        ),
        "an encoder-decoder model": model.is_encoder_decoder,
        "a multimodal model": model.is_multimodal_model or model.uses_mrope,
        "a diffusion model": model.is_diffusion,
        "an encoder or pooling model": model.runner_type != "generate",
    }
    if found := [kind for kind, present in kinds.items() if present]:
        yield (
            f"{model.model} ({model.architecture}) is {' and '.join(found)}, which cpu-backend "
            f"has no kernels for yet. {_OTHER_MODEL}"
        )
    if str(model.dtype) not in ("torch.float32", "torch.bfloat16", "torch.float16"):
        yield f"cpu-backend has no kernels for {model.dtype}. Use --dtype auto."


def _feature_problems(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    features = (
        ("LoRA adapters", "--enable-lora", config.lora_config),
        ("speculative decoding", "--speculative-config", config.speculative_config),
        ("watermarking", "--watermark-config", config.watermark_config),
        ("prompt embeddings", "--enable-prompt-embeds", model.enable_prompt_embeds),
        ("custom logits processors", "--logits-processors", model.logits_processors),
        ("weight updates", "--weight-transfer-config", config.weight_transfer_config),
        ("KV transfer", "--kv-transfer-config", config.kv_transfer_config),
        ("encoder-cache transfer", "--ec-transfer-config", config.ec_transfer_config),
        ("fast prefill", "--kv-sharing-fast-prefill", config.cache_config.kv_sharing_fast_prefill),
        ("batch invariance", "VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT),
    )
    for feature, option, requested in features:
        if requested:
            yield f"cpu-backend does not support {feature} yet. Remove {option}."


def _cache_problems(config: VllmConfig) -> Iterator[str]:
    cache = config.cache_config
    model_dtype = str(config.model_config.dtype).removeprefix("torch.")
    if cache.cache_dtype not in ("auto", model_dtype):
        yield (
            f"--kv-cache-dtype {cache.cache_dtype} is not supported: cpu-backend keeps the KV "
            f"cache in the model's dtype, {model_dtype}. Use --kv-cache-dtype auto."
        )
    if cache.user_specified_block_size and cache.block_size % BLOCK_MULTIPLE:
        yield (
            f"--block-size {cache.block_size} does not suit cpu-backend's attention kernel, which "
            f"works on tiles of {BLOCK_MULTIPLE} tokens. Use a multiple of {BLOCK_MULTIPLE}, or "
            "remove the flag."
        )


def _parallel_problems(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    executor = parallel.distributed_executor_backend
    if executor in ("ray", "external_launcher") or parallel.data_parallel_backend == "ray":
        yield (
            "cpu-backend cannot place ranks that Ray or an external launcher starts yet. Remove "
            "--distributed-executor-backend and --data-parallel-backend."
        )
    features = (
        ("several machines", "--nnodes", parallel.nnodes > 1),
        ("dual-batch overlap", "--enable-dbo and --ubatch-size", parallel.use_ubatching),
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
    }
    for option, value in gpu_options.items():
        if value:
            yield f"{option} is for GPUs, and cpu-backend places all memory itself. Remove it."
