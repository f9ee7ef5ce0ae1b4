"""The supported vLLM versions, their differences, and every patch that we apply to vLLM.

Each patch says why no hook serves. tests/plugin/test_compat.py has a test for each that fails
once it is needless. vLLM is imported late, so that a wrong version is refused before it can break
an import.
"""

import dataclasses
import functools
import importlib.metadata
import inspect
import itertools
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from types import SimpleNamespace
from typing import Any

import torch

from cpu_backend.errors import Refusal
from cpu_backend.host import settings
from cpu_backend.kernels import pages
from cpu_backend.plugin.published import scheme

SUPPORTED_VLLM = ((0, 34), (0, 35))

_IDLE_SECONDS = 0.5
_QUEUE_CHUNK_BYTES, _QUEUE_CHUNKS = 256 << 10, 10
QUEUE_BYTES = (_QUEUE_CHUNK_BYTES + 4096) * _QUEUE_CHUNKS
"""The most that one of vLLM's message queues takes of /dev/shm."""


def vllm_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("vllm"))[:2]))


def require_supported_vllm() -> None:
    if vllm_release() not in SUPPORTED_VLLM:
        version = importlib.metadata.version("vllm")
        names = [f"{major}.{minor}" for major, minor in SUPPORTED_VLLM]
        raise Refusal(
            f"vLLM {version} is installed, but cpu-backend builds on interfaces that change with "
            f"each release and supports only {' and '.join(names)}. Run "
            f"`pip install 'vllm=={names[-1]}.*'`, or turn the plugin off with "
            f"{settings.ACTIVATION}=0."
        )


def masked_token_ids(model_config: Any) -> list[int]:
    """The tokens that are never sampled. vLLM 0.34 has no such option."""
    return getattr(model_config, "masked_token_ids", None) or []


def keep_states_only_at_step_ends(layer: Any) -> None:
    """Say so of a recurrent layer, so that the scheduler ends steps where blocks do."""
    if vllm_release() > (0, 34):
        layer.get_cache_checkpoint_alignment = lambda: None
        return
    describe = layer.get_kv_cache_spec
    layer.get_kv_cache_spec = lambda config: dataclasses.replace(
        describe(config), num_prefill_checkpoint_blocks=0, prefill_checkpoint_alignment=None
    )


@functools.cache
def install() -> None:
    """Apply the patches that last as long as the process."""
    _hide_cpu_variables()
    _limit_default_step()
    _modest_queues()
    _nameless_queues()
    _lock_within_the_process()
    _heed_signals_while_idle()
    _fail_open_requests_at_stop()
    _allow_speculation()
    _bound_token_ids()
    _refuse_gguf()
    if vllm_release() > (0, 34):
        _fork_workers()
    else:
        _heed_signals_while_starting()


def _hide_cpu_variables() -> None:
    """Keep the VLLM_CPU_* values from vLLM; the host layer reads them from the environment.

    vLLM's getters crash on values that we accept, such as a KV space of 0.5, and its
    multiprocessing executor would bind the threads that we place.
    """
    from vllm import envs

    envs.environment_variables.update(
        {
            settings.KV_CACHE_SPACE: lambda: None,
            settings.RESERVED_CPUS: lambda: None,
            settings.THREADS_BIND: lambda: "nobind",
        }
    )


def _limit_default_step() -> None:
    """Size the default step for this machine.

    Platform hooks see max_num_batched_tokens only after vLLM has filled in its default, when a
    user's choice can no longer be told from it.
    """
    from vllm.engine.arg_utils import EngineArgs

    from cpu_backend.plugin import resources

    fill_defaults = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    @functools.wraps(fill_defaults)
    def fill_and_limit(args: Any, usage: Any, model_config: Any, parallel_config: Any) -> None:
        unset, keep_seqs = args.max_num_batched_tokens is None, args.max_num_seqs is not None
        fill_defaults(args, usage, model_config, parallel_config)
        if unset:
            resources.limit_step(args, model_config, parallel_config, keep_seqs)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = fill_and_limit


def _modest_queues() -> None:
    """Make the queues between processes small, and their readers sleep.

    vLLM's take up to 240 MiB of /dev/shm each, and their readers spin for a second after every
    message, on the cores that compute. Neither has a setting. Larger messages go by socket.
    """
    import zmq
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue, SpinCondition

    make_queue = MessageQueue.__init__

    @functools.wraps(make_queue)
    def make_small_queue(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(make_queue).bind(*args, **kwargs)
        call.arguments.update(max_chunk_bytes=_QUEUE_CHUNK_BYTES, max_chunks=_QUEUE_CHUNKS)
        make_queue(*call.args, **call.kwargs)

    MessageQueue.__init__ = make_small_queue

    class Lossless(zmq.Socket):
        """With these options a wake-up may be dropped, and a reader then sleeps for 5 s."""

        def setsockopt(self, option: int, value: Any) -> None:  # type: ignore[override]
            if option not in (zmq.SNDHWM, zmq.CONFLATE):
                self.set(option, value)

    make_condition = SpinCondition.__init__

    @functools.wraps(make_condition)
    def make_sleeper(condition: Any, is_reader: bool, context: Any, notify_address: str) -> None:
        sockets = SimpleNamespace(socket=functools.partial(context.socket, socket_class=Lossless))
        make_condition(condition, is_reader, sockets, notify_address, busy_loop_s=0)

    SpinCondition.__init__ = make_sleeper


def _nameless_queues() -> None:
    """Remove a queue's file once its readers have it. vLLM leaves a killed writer's behind."""
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    wait = MessageQueue.wait_until_ready

    @functools.wraps(wait)
    def wait_and_unlink(messages: Any) -> None:
        wait(messages)
        if messages.buffer is not None and messages.buffer.is_creator:
            messages.buffer.is_creator = False
            messages.buffer.shared_memory.unlink()

    MessageQueue.wait_until_ready = wait_and_unlink


def _lock_within_the_process() -> None:
    """vLLM gives even a lone rank a lock between processes, which is a file in /dev/shm."""
    from vllm.v1.executor import uniproc_executor

    uniproc_executor.Lock = threading.Lock


def _heed_signals_while_idle() -> None:
    """vLLM's idle engine waits without a time limit, so it can sleep through SIGTERM.

    Python runs handlers between bytecodes, and a signal that comes just before the wait does not
    interrupt it. That is common where the engine shares a core with the client that stops it.
    """
    from vllm.v1.engine.core import EngineCoreProc

    take_inputs = EngineCoreProc._process_input_queue

    def get(inputs: queue.Queue[Any], block: bool = True, timeout: float | None = None) -> Any:
        while block and timeout is None:
            with suppress(queue.Empty):
                return queue.Queue.get(inputs, timeout=_IDLE_SECONDS)
        return queue.Queue.get(inputs, block, timeout)

    @functools.wraps(take_inputs)
    def take_inputs_wakefully(engine: Any) -> None:
        engine.input_queue.get = functools.partial(get, engine.input_queue)
        take_inputs(engine)

    EngineCoreProc._process_input_queue = take_inputs_wakefully


def _heed_signals_while_starting() -> None:
    """vLLM 0.34's server forgets a SIGTERM that comes while it waits for its engines, and serves.

    Its handler raises KeyboardInterrupt, which the scope of the handshake's socket swallows.
    """
    from vllm.v1.engine import utils

    socket_scope = utils.zmq_socket_ctx

    @contextmanager
    def interruptible_scope(*args: Any, **kwargs: Any) -> Iterator[Any]:
        stack = ExitStack()
        with closing(stack):  # Closed this way, the inner scope is never shown the exception.
            yield stack.enter_context(socket_scope(*args, **kwargs))

    utils.zmq_socket_ctx = interruptible_scope


def _fail_open_requests_at_stop() -> None:
    """vLLM's server kills its engine, stops listening to it, and then waits for open requests.

    Only an engine that is between steps has the time to abort them, so the server would not end.
    """
    from vllm.utils.async_utils import run_in_loop
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.exceptions import EngineDeadError

    stop = AsyncLLM.shutdown

    @functools.wraps(stop)
    def stop_and_answer(engine: Any, *args: Any, **kwargs: Any) -> None:
        stop(engine, *args, **kwargs)
        if listener := getattr(engine, "output_handler", None):
            fail_all = engine.output_processor.propagate_error
            run_in_loop(listener.get_loop(), fail_all, EngineDeadError())

    AsyncLLM.shutdown = stop_and_answer


def _allow_speculation() -> None:
    """vLLM refuses it for every runner derived from its standalone one, and asks no platform."""
    from vllm.config import VllmConfig

    lacking = VllmConfig._get_standalone_cpu_model_runner_unsupported_features

    @functools.wraps(lacking)
    def still_lacking(config: Any) -> list[str]:
        return [feature for feature in lacking(config) if feature != "speculative decoding"]

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = still_lacking


def _fork_workers() -> None:
    """Let a forked engine fork its workers, which use no CUDA.

    Once anything has asked PyTorch for a GPU, vLLM 0.35 would spawn them. That costs an import, and
    breaks a script with no main guard.
    """
    from vllm.utils import system_utils

    system_utils.cuda_is_in_bad_fork = lambda: False


@functools.cache
def load_adapters_early() -> None:
    """Have `vllm.LLM` load a new adapter as its request arrives, as the server does.

    Otherwise a bad one is first read in the middle of a step, and fails the engine.
    """
    from vllm.v1.engine.llm_engine import LLMEngine

    add_request = LLMEngine.add_request

    @functools.wraps(add_request)
    def load_and_add(engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(add_request).bind(engine, *args, **kwargs).arguments
        adapter: Any = given.get("lora_request")
        enabled = adapter is not None and engine.vllm_config.lora_config is not None
        if enabled and (adapter.load_inplace or adapter.lora_int_id not in engine.list_loras()):
            engine.add_lora(adapter)
        return add_request(engine, *args, **kwargs)

    LLMEngine.add_request = load_and_add


@contextmanager
def ray_on_cpus(worker: type, reserve: Callable[[Any], None]) -> Iterator[None]:
    """Inside, vLLM's Ray executor starts `worker` actors on what `reserve(parallel_config)` got.

    It names both itself, looks devices up among accelerators, and allows one to a rank.
    """
    from vllm.v1.executor import ray_executor_v2

    with (
        _replaced(ray_executor_v2, "RayWorkerProc", worker),
        _replaced(ray_executor_v2, "initialize_ray_cluster", reserve),
    ):
        yield


def _bound_token_ids() -> None:
    """Fail a request with a token that has no embedding, and not the engine.

    vLLM accepts any that the tokenizer knows, from 0.35 on only for multimodal models. Those may
    stand where media do. The platform's own check of a request is not told the model.
    """
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    validate = InputProcessor._validate_model_input

    @functools.wraps(validate)
    def validate_for_model(processor: Any, prompt: Any, prompt_type: str) -> None:
        validate(processor, prompt, prompt_type)
        ids = list(prompt.get("prompt_token_ids") or ())
        for place in itertools.chain(*prompt.get("mm_placeholders", {}).values()):
            for first, last in place.extract_embeds_range():
                ids[first : last + 1] = [0] * (last + 1 - first)
        if (largest := max(ids, default=-1)) >= processor.model_config.get_vocab_size() > 0:
            raise VLLMValidationError(f"Token id {largest} is out of vocabulary")

    InputProcessor._validate_model_input = validate_for_model


def _refuse_gguf() -> None:
    """vLLM fails on such a model's missing config.json before it asks the platform anything."""
    from vllm.engine.arg_utils import EngineArgs

    configure = EngineArgs.create_engine_config

    @functools.wraps(configure)
    def check_and_configure(args: Any, *more: Any, **kwargs: Any) -> Any:
        scheme.refuse_gguf(str(args.model))
        return configure(args, *more, **kwargs)

    EngineArgs.create_engine_config = check_and_configure


def override(owner: object, name: str, replacement: object) -> None:
    """Replace a method of one of vLLM's objects. Fails if vLLM has renamed it."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def uncommitted_kv_cache() -> AbstractContextManager[None]:
    """Inside, a new KV cache takes memory only as it is used.

    vLLM's allocator fills the whole cache with zeros, and its CPU runner cannot be given another.
    """
    from vllm.v1.worker import utils

    def allocate(size: int, device: torch.device) -> torch.Tensor:
        return pages.fresh(size).view(torch.int8)

    return _replaced(utils, "_allocate_kv_cache_buffer", allocate)


def on_model_created(prepare: Callable[[torch.nn.Module], None]) -> AbstractContextManager[None]:
    """Inside, `prepare` sees each model after it is built and before its weights are read.

    vLLM has no hook at that point, and none that replaces the method of every unquantized layer:
    `register_oot` goes by exact class name, and models derive classes of their own.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    create_model = BaseModelLoader.create_model

    def create_and_prepare(*args: Any, **kwargs: Any) -> torch.nn.Module:
        model = create_model(*args, **kwargs)
        prepare(model)
        return model

    return _replaced(BaseModelLoader, "create_model", create_and_prepare)


def sparing_transformers(compiling: bool) -> AbstractContextManager[None]:
    """Inside, vLLM 0.34 leaves the classes of transformers usable, and whole unless `compiling`.

    It would alter each that its Transformers backend runs, for good, and in such a way that
    transformers itself can no longer build that model in this process.
    """
    if vllm_release() > (0, 34):
        return nullcontext()
    from transformers import PreTrainedModel
    from vllm.compilation import decorators
    from vllm.config import get_current_vllm_config_or_none

    alter = decorators._support_torch_compile

    def alter_sparingly(kind: Any, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(kind, PreTrainedModel) or kind.__module__.startswith("vllm."):
            return alter(kind, *args, **kwargs)
        if not compiling or decorators.TorchCompileWithNoGuardsWrapper in kind.__bases__:
            return kind
        plain, altered = kind.__init__, alter(kind, *args, **kwargs).__init__

        def build(model: Any, *args: Any, **kwargs: Any) -> None:
            model.do_not_compile = True  # vLLM's constructor decides anew.
            (altered if get_current_vllm_config_or_none() else plain)(model, *args, **kwargs)

        kind.__init__ = build
        return kind

    return _replaced(decorators, "_support_torch_compile", alter_sparingly)


def one_gloo_connection() -> AbstractContextManager[None]:
    """Inside, the new process groups of a lone rank all use the connection of its world group.

    vLLM makes a dozen gloo groups even for one rank, and names their backend itself. Each has a
    thread that wakes 100 times a second and preempts the kernels' threads.
    """
    distributed, name = torch.distributed, "shared_gloo"
    new_group = distributed.new_group

    def world_connection(*_: Any) -> Any:
        return distributed.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))

    def new_shared_group(*args: Any, **kwargs: Any) -> Any:
        if distributed.get_world_size() == 1:
            kwargs["backend"] = name
            if name not in distributed.Backend.backend_list:
                distributed.Backend.register_backend(name, world_connection, devices=["cpu"])
        return new_group(*args, **kwargs)

    return _replaced(distributed, "new_group", new_shared_group)


def around_checkpoint_reading(
    load: Callable[[torch.nn.Module, Callable[[], list[str]], Callable[[], None]], None],
) -> AbstractContextManager[None]:
    """Inside, vLLM's default loader calls `load(model, files, read)` to fill a model.

    `files()` lists the checkpoint's files, and `read()` does what the loader would have done.
    A loader of our own would take up `--load-format`, by which this one chooses its files.
    """
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def load_through(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
        def files() -> list[str]:
            return loader._prepare_weights(
                model_config.model,
                None,
                model_config.revision,
                getattr(model, "fall_back_to_pt_during_load", True),
                getattr(model, "allow_patterns_overrides", None),
            )[1]

        load(model, files, lambda: load_weights(loader, model, model_config))

    return _replaced(DefaultModelLoader, "load_weights", load_through)


@contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
