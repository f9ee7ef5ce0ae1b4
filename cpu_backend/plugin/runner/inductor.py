"""The opt-in torch.compile route: Inductor compiles what lies between our kernels.

It takes the place of replay. vLLM drives it, and keeps its artifacts in vLLM's own cache.
"""

import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from vllm import envs
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import CompilationMode, VllmConfig
from vllm.config.utils import is_runtime_default

from cpu_backend.host import settings
from cpu_backend.kernels import native

_BACKEND = "inductor"
_CACHE_KEY = "cpu_backend_kernels"


def wanted(config: VllmConfig) -> bool:
    compilation = config.compilation_config
    return bool(compilation.backend == _BACKEND and compilation.mode != CompilationMode.NONE)


def problems(config: VllmConfig) -> Iterator[str]:
    mode, backend = config.compilation_config.mode, config.compilation_config.backend
    if mode and backend != _BACKEND:  # An unset mode is false, like NONE.
        yield (
            f"Compilation mode {CompilationMode(mode).name} is not supported with the {backend} "
            f'backend. Add "backend": "{_BACKEND}" to --compilation-config, or remove the mode, '
            "and cpu-backend replays each step natively, which is faster."
        )
    compiler = settings.compiler()
    if wanted(config) and shutil.which(compiler) is None:
        yield (
            f"The {_BACKEND} backend needs a C++ compiler, but {compiler} was not found. Install "
            "it, name another in CXX, or remove --compilation-config: nothing else needs one."
        )


def configure(config: VllmConfig) -> None:
    compilation = config.compilation_config
    if not wanted(config):
        compilation.mode = CompilationMode.NONE
        return
    # vLLM's own mode can spare a second start the tracing too, but cannot save a frozen graph.
    tuning = _tunes(config)
    compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE if tuning else CompilationMode.VLLM_COMPILE
    compilation.splitting_ops = []  # Pieces serve CUDA graphs.
    compilation.cudagraph_capture_sizes = []
    compilation.post_init_cudagraph_sizes()  # Completes compile_sizes, which vLLM skips on a CPU.
    compilation.ir_enable_torch_wrap = False
    for name, value in vars(compilation.pass_config).items():
        if is_runtime_default(value):  # Each of these fusions ends in a GPU kernel.
            setattr(compilation.pass_config, name, False)
    # Otherwise the thread count of the first start is compiled in.
    compilation.inductor_compile_config.setdefault("cpp.dynamic_threads", True)
    # vLLM keys its cache by additional_config too.
    config.additional_config = {**config.additional_config, _CACHE_KEY: _kernels()}


@contextmanager
def compiling(config: VllmConfig, model: torch.nn.Module) -> Iterator[None]:
    """The scope of the model's first step, which compiles it or loads it from the cache."""
    for layer in config.compilation_config.static_forward_context.values():
        layer.use_direct_call = False  # As one opaque op, attention finds each step's batch.
    if not _tunes(config):
        yield
        return
    module: TorchCompileWithNoGuardsWrapper
    for module in model.modules():
        if hasattr(module, "_allow_aot_compile"):
            module._allow_aot_compile = False  # That, too, would try to save the frozen graph.
    # vLLM does not place Inductor's cache on this path.
    folder = Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", f"cpu_backend-{_kernels()}")
    os.environ[settings.INDUCTOR_CACHE] = str(folder)
    # Inductor tunes a product only if its weight is a constant.
    with torch._inductor.config.patch(freezing=True):
        yield


def _tunes(config: VllmConfig) -> bool:
    return bool(config.compilation_config.inductor_compile_config.get("max_autotune"))


def _kernels() -> str:
    return f"{importlib.metadata.version('cpu-backend')}-{native.variant()}"
