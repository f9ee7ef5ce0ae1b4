"""What vLLM asks of a device, answered for a CPU.

vLLM imports this module while it is still importing itself, so anything beyond its platform
interface is imported by the method that needs it.
"""

import math
import sys
from typing import TYPE_CHECKING

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from cpu_backend.host import versions
from cpu_backend.plugin import entry
from cpu_backend.plugin.compat import log_filters, patches
from cpu_backend.plugin.server import footprint

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.selector import AttentionSelectorConfig


class CPUBackendPlatform(Platform):
    _enum = PlatformEnum.CPU
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    ray_device_key = "CPU"
    # vLLM decorates some helpers with torch.compile, whose default needs a compiler at run time.
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        versions.require_supported_vllm()
        entry.fork_engines()
        if entry.is_command():
            footprint.begin_imports()
        log_filters.install()
        patches.install(patches.EARLY)  # vLLM imports and parses before it loads general plugins.

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        from cpu_backend.plugin.config import resources

        # `--dtype auto` casts a float32 checkpoint to the first of these, and keeps the others.
        variant = resources.variant()
        names = dict.fromkeys([variant.auto_dtype, *variant.dtypes])
        return [getattr(torch, name) for name in names]

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        from cpu_backend.plugin.server import arguments

        if parser is not None:
            arguments.set_defaults(parser)
        # One of several API servers is handed its arguments, and makes no parser.
        if parser is not None or "vllm.entrypoints.launchers.app" in sys.modules:
            patches.install(patches.SERVER)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from cpu_backend.plugin.config import defaults
        from cpu_backend.plugin.server import kv_events

        kv_events.default_to_loopback(vllm_config.kv_events_config)
        defaults.apply_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from cpu_backend.plugin.config import defaults

        defaults.check_and_update(vllm_config)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        from cpu_backend.plugin.layers.ssm import drafts_hidden

        with drafts_hidden(vllm_config):
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def validate_request(
        cls, processed_inputs: object, params: "SamplingParams | PoolingParams"
    ) -> None:
        from vllm.exceptions import VLLMValidationError

        if any(map(math.isnan, (getattr(params, "logit_bias", None) or {}).values())):
            raise VLLMValidationError("logit_bias must not be NaN.", parameter="logit_bias")
        match (getattr(params, "extra_kwargs", None) or {}).get("compressed_token_type_ids"):
            case None:
                pass
            case [int(start), int(stop)] if 0 <= start <= stop < 2**31:
                pass
            case other:
                raise VLLMValidationError(
                    f"compressed_token_type_ids is {other!r}. Give the start and the end of the "
                    "second text, as two token positions."
                )

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from cpu_backend.plugin.quantization import methods

        methods.require_ours(quant)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: object,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from cpu_backend.plugin.layers import attention

        attention.require_supported(attn_selector_config)
        if attn_selector_config.use_mla:
            return "cpu_backend.plugin.layers.mla.MLABackend"
        return "cpu_backend.plugin.layers.attention.PagedBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: object) -> type:
        from cpu_backend.plugin.layers.mla import NoPrefill

        return NoPrefill

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "cpu_backend.plugin.layers.lora.PunicaWrapperCPU"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "cpu_backend.plugin.distributed.communicator.Communicator"

    @classmethod
    def get_pass_manager_cls(cls) -> str:
        return "cpu_backend.plugin.runner.inductor_passes.UserPasses"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        from cpu_backend.plugin.config import resources

        return resources.total_memory()

    @classmethod
    def get_current_memory_usage(cls, device: torch.types.Device = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own kernels are for GPUs, and ours load when a configuration is checked."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """The caller has seeded torch's CPU generator already."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Caches are bound by layer name, so layers may share an index."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True
