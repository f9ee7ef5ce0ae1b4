"""The changes that a CPU needs in vLLM's configuration. vLLM may apply them more than once."""

import os

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from cpu_backend.host import checks, settings
from cpu_backend.kernels import native
from cpu_backend.kernels.attention import BLOCK_MULTIPLE
from cpu_backend.plugin import entry
from cpu_backend.plugin.compat import patches
from cpu_backend.plugin.config import default_drafter, plugin_config, resources, unsupported
from cpu_backend.plugin.config.rope_context import keep_to_one_table
from cpu_backend.plugin.distributed import executors
from cpu_backend.plugin.runner import inductor
from cpu_backend.plugin.server import tmpdir

logger = init_logger(f"vllm.{__name__}")

WORKER = "cpu_backend.plugin.worker.CPUWorker"
_TRACKING_FORMATS = ("auto", "hf", "mistral", "pt", "safetensors")


def apply_defaults(config: VllmConfig) -> None:
    """Runs before vLLM fills in its own defaults, while the user's choices can still be seen."""
    checks.require_valid_values(os.environ)
    unsupported.refuse(config)
    _round_block_size(config)
    if config.model_config is not None and config.model_config.enforce_eager:
        _warn_of_eager_steps(config)
    transfer = config.kv_transfer_config
    if transfer and not transfer.kv_connector_module_path:  # Only ExampleConnector gets this far.
        transfer.kv_connector_module_path = "cpu_backend.plugin.prefix_cache.file_connector"
        transfer.kv_load_failure_policy = "recompute"
    keep_to_one_table(config.model_config)
    _scale_queries_by_position(config.model_config)
    _keep_states_in_float32(config)
    _keep_pictures_whole(config)
    default_drafter.choose(config)
    inductor.configure(config)
    # An enabled custom op calls a kernel that this wheel has only for GPUs. Disabled, it runs as
    # plain PyTorch, unless the layers package has a kernel of ours for it.
    config.compilation_config.custom_ops = ["none"]


def check_and_update(config: VllmConfig) -> None:
    config.compilation_config.cudagraph_capture_sizes = []
    # Scheduling ahead hides host work behind a device's. Here both would want the same cores.
    config.scheduler_config.async_scheduling = False
    config.profiler_config.torch_profiler_dump_cuda_time_total = False

    parallel = config.parallel_config
    parallel.disable_custom_all_reduce = True
    parallel.disable_nccl_for_dp_synchronization = True
    if parallel.worker_cls == "auto":
        parallel.worker_cls = WORKER
    executors.configure(config)
    if parallel.use_ubatching:
        parallel.enable_dbo, parallel.ubatch_size = False, 0
        plugin_config.write(config, overlap=True)

    if config.model_config is None:  # vLLM builds an empty configuration to read its defaults.
        return
    if config.model_config.quantization and config.load_config.load_format in _TRACKING_FORMATS:
        # vLLM stops looking for missing weights in a quantized model; ours has ordinary layers.
        config.load_config.model_loader_extra_config.setdefault("enable_weights_track", True)
    if config.lora_config:
        patches.install(patches.LORA)
        # This gives every model the slots that take both forms of adapters for experts.
        config.lora_config.enable_mixed_moe_lora_format = True
    _keep_prefixes_on_disk(config)
    native.load()
    resources.check(config)
    if entry.is_command() and not executors.uses_ray(config):  # Ray's hosts lack the folder.
        tmpdir.gather()
    if entry.is_command():  # Without this, vLLM kills the engine as soon as it has told it to stop.
        os.environ.setdefault(settings.EXIT_SECONDS, str(envs.VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS))


def _keep_prefixes_on_disk(config: VllmConfig) -> None:
    if not (size := settings.prefix_cache_size()):
        return
    patches.install(patches.DISK_CACHE)
    if config.cache_config.enable_prefix_caching:
        plugin_config.write(config, prefix_cache_bytes=size)
    elif plugin_config.read(config).memory_plan is None:  # Other processes check the config again.
        logger.info("No prompts are kept on disk, since this model runs without prefix caching")


def _round_block_size(config: VllmConfig) -> None:
    cache = config.cache_config
    if cache.user_specified_block_size and (short := -cache.block_size % BLOCK_MULTIPLE):
        logger.info(
            "--block-size %d is rounded up to %d, since attention works on tiles of %d tokens",
            *(cache.block_size, cache.block_size + short, BLOCK_MULTIPLE),
        )
        cache.block_size += short


def _warn_of_eager_steps(config: VllmConfig) -> None:
    if plugin_config.read(config).memory_plan is None:  # Other processes check the config again.
        logger.warning(
            "--enforce-eager turns off replay and default drafts, so each token takes some 15 ms "
            "of Python: a small model decodes several times slower. cpu-backend compiles nothing "
            "at start-up, so remove the flag."
        )


def _scale_queries_by_position(model: ModelConfig | None) -> None:
    """Ministral 3 has this among its rope parameters. vLLM reads it only from Mistral's format."""
    if model is None:
        return
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if beta := rope.get("llama_4_scaling_beta"):
        original = rope["original_max_position_embeddings"]
        scaling = {"beta": beta, "original_max_position_embeddings": original}
        model.hf_text_config.llama_4_scaling = scaling


def _keep_pictures_whole(config: VllmConfig) -> None:
    """In Gemma 3 and its kin, a picture's tokens see each other, so one step must have them all."""
    model = config.model_config
    if model is not None and model.is_multimodal_model and model.is_mm_prefix_lm:
        config.scheduler_config.disable_chunked_mm_input = True


def _keep_states_in_float32(config: VllmConfig) -> None:
    """A 16-bit SSM state is rounded at each step's end, so results would depend on chunking."""
    cache, model = config.cache_config, config.model_config
    if model is None or not (model.is_hybrid or model.is_attention_free):
        return
    unchosen = cache.mamba_ssm_cache_dtype == cache.mamba_cache_dtype == "auto"
    if unchosen or envs.VLLM_BATCH_INVARIANT:
        cache.mamba_ssm_cache_dtype = "float32"
