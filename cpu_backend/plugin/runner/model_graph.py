"""A model's computation over static buffers, for the target and its drafters alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces_base import VllmModel
from vllm.sequence import IntermediateTensors

from cpu_backend import replay
from cpu_backend.plugin.artifacts.graphs import GraphArtifacts, Programs
from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.distributed import communicator
from cpu_backend.plugin.runner.attn_metadata import LayerMetadata
from cpu_backend.plugin.runner.buffers import BatchBuffers, flat_view

logger = init_logger(f"vllm.{__name__}")

CUSTOM_OPS = replay.CustomOps(python=("vllm", "vllm_ir"), opaque=communicator.OPAQUE_OPS)


class Stage:
    """A part of the step, as a function of the token count. It runs eagerly until recorded."""

    def __init__(self, function: Callable[[int], Any], max_tokens: int, widen: bool) -> None:
        self.function, self.max_tokens, self.widen = function, max_tokens, widen
        self.program: replay.Program | None = None
        self.eager_seconds = 0.0

    def __call__(self, num_tokens: int) -> Any:
        if self.program is None:
            return self.run_eagerly(num_tokens)
        return self.program(num_tokens)

    @torch.inference_mode()
    def run_eagerly(self, num_tokens: int) -> Any:
        started = perf_counter()
        result = self.function(num_tokens)
        self.eager_seconds += perf_counter() - started
        return result


class ModelGraph:
    """The backbone writes every token's hidden state, and the head turns some of them into logits.

    Both are replayed once record() has succeeded. Otherwise they call the model, which runs
    eagerly or through Inductor. Hidden states stay in float32 between the two, so a token's logits
    do not depend on whether its step also held a prompt.
    """

    hidden_states: torch.Tensor
    hidden_dtype: torch.dtype
    """What the model itself returns them in."""
    more_states: torch.Tensor
    """What a draft head reads, if the model returns anything beside its hidden states."""

    def __init__(
        self,
        model: VllmModel,
        config: VllmConfig,
        buffers: BatchBuffers,
        attn_metadata: LayerMetadata,
        has_head: bool,
        max_tokens: int | None = None,
    ) -> None:
        self.model, self.config, self.buffers = model, config, buffers
        self.attn_metadata = attn_metadata
        self.max_tokens = max_tokens or len(buffers.input_ids)
        self.max_logits = len(buffers.logits_indices)
        self.inputs: dict[str, Callable[[int], object]] = {
            "input_ids": lambda num_tokens: buffers.input_ids[:num_tokens],
            "positions": lambda num_tokens: buffers.positions[:num_tokens],
            "intermediate_tensors": lambda _: None,
            "inputs_embeds": lambda _: None,
        }
        """The model's arguments, by the token count. Features add views of their own buffers."""
        self.obstacle: str | None = None
        """Why the graph must not be recorded, if a feature knows a reason."""
        self.is_replayed = False
        """Whether every stage is recorded, so that a step runs none of the model's Python."""
        self._logits_indices = flat_view(buffers.logits_indices)
        self._backbone = Stage(self.forward, self.max_tokens, widen=True)
        self._head = Stage(self._compute_logits, self.max_logits, widen=True)
        self._stages = {"forward": self._backbone} | ({"head": self._head} if has_head else {})

    def add_stage(self, name: str, function: Callable[[int], None]) -> Stage:
        """Record a feature's own part of the step too. It keeps the roundings of eager mode."""
        self._stages[name] = Stage(function, self.max_tokens, widen=False)
        return self._stages[name]

    def backbone(self, num_tokens: int, needs_python: bool = False) -> IntermediateTensors | None:
        """Run the batch in the buffers. A pipeline rank before the last returns what to send on."""
        if needs_python:
            with cuda_stubs():
                to_send = self._backbone.run_eagerly(num_tokens)
        else:
            to_send = self._backbone(num_tokens)
        return None if to_send is None else IntermediateTensors(dict(to_send))

    def head(self, logits_indices: Sequence[int]) -> torch.Tensor:
        """The logits of up to `max_logits` tokens of the batch, valid until the next call."""
        for row, index in enumerate(logits_indices):
            self._logits_indices[row] = index
        return self._head(len(logits_indices))

    def forward_context(self, num_tokens: int) -> AbstractContextManager[None]:
        return set_forward_context(self.attn_metadata, self.config, num_tokens=num_tokens)

    def forward(self, num_tokens: int) -> dict[str, torch.Tensor] | None:
        """The backbone in Python. This is what gets recorded."""
        with self.forward_context(num_tokens):
            result = self.model(**self.arguments(num_tokens))
        if isinstance(result, IntermediateTensors):
            return dict(result.tensors)
        if isinstance(result, tuple):
            result, more = result
            self._keep("more_states", more if isinstance(more, list) else [more])
        self._keep("hidden_states", [result])
        self.hidden_dtype = result.dtype
        return None

    def _keep(self, name: str, parts: list[torch.Tensor]) -> None:
        """Copy states side by side into a float32 buffer. Only a first run shows its width."""
        *shape, width = parts[0].shape
        if not hasattr(self, name):
            size = (self.max_tokens, *shape[1:], len(parts) * width)
            setattr(self, name, torch.empty(size, dtype=torch.float32))
        for number, part in enumerate(parts):
            getattr(self, name)[: len(part)].narrow(-1, number * width, width).copy_(part)

    def arguments(self, num_tokens: int) -> dict[str, object]:
        return {name: view(num_tokens) for name, view in self.inputs.items()}

    def _compute_logits(self, count: int) -> torch.Tensor:
        chosen = self.hidden_states.index_select(0, self.buffers.logits_indices[:count])
        # Replay keeps float32 through this cast, since only our kernels see its result.
        return self.model.compute_logits(chosen.to(self.hidden_dtype))

    def warm_up(self) -> None:
        """Run a tiny batch, so that a model that we cannot run fails now."""
        self.buffers.fill_dummy()
        self._run_all_eagerly(replay.MIN_TOKENS)

    def _run_all_eagerly(self, num_tokens: int) -> None:
        for stage in self._stages.values():
            stage.run_eagerly(num_tokens)

    def record(self, artifacts: GraphArtifacts | None, title: str = "Decode step") -> None:
        """Record the stages or find them in the store, and log what will run eagerly."""
        if artifacts is None:
            programs = self._record_stages()
        else:
            limits = {name: stage.max_tokens for name, stage in self._stages.items()}
            block_sizes = {name: each.block_size for name, each in self.attn_metadata.items()}
            programs = artifacts.recall_or_record(
                self._record_stages,
                lambda: self._run_all_eagerly(2),
                self.model,
                self.named_buffers(),
                [limits, block_sizes],
            )
        for name, program in programs.items():
            self._stages[name].program = program
        self.is_replayed = programs.keys() == self._stages.keys()
        if programs:
            logger.info("%s: %s", title, replay.summary(programs.values()))

    def _record_stages(self) -> Programs:
        programs: Programs = {}
        for name, stage in self._stages.items():
            try:
                if self.obstacle:
                    raise replay.Unrecordable(self.obstacle)
                programs[name] = replay.record(
                    stage.function, stage.max_tokens, CUSTOM_OPS, stage.widen
                )
            except replay.Unrecordable as reason:
                if stage is self._backbone:
                    logger.warning(
                        "Steps run eagerly, which is slower than replaying them: %s", reason
                    )
                    break
                logger.info("The %s of each step runs eagerly: %s", name, reason)
        return programs

    def named_buffers(self) -> dict[str, torch.Tensor]:
        """What a recording reads and writes besides the model, by names that outlast a process."""
        named: dict[str, object] = {
            name: getattr(self, name, None) for name in ("hidden_states", "more_states")
        }
        named |= {f"input {name}": view for name, view in self.arguments(self.max_tokens).items()}
        for layer, metadata in self.attn_metadata.items():
            named |= {f"{layer} seq_lens": metadata.seq_lens, f"{layer} ahead": metadata.ahead}
            named[f"{layer} draft_rows"] = metadata.draft_rows
        named |= {f"segment {kind}": each.memory for kind, each in communicator.segments().items()}
        tensors = {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}
        return self.buffers.named() | tensors

    def forget_recording(self) -> None:
        """Run eagerly from now on. The programs hold on to the weights and the KV cache."""
        self.is_replayed = False
        for stage in self._stages.values():
            stage.program = None

    def replays_backbone(self) -> bool:
        return self._backbone.program is not None

    def native_share(self) -> float:
        """The share of a step's ops that our kernels run; 0 if the step is not replayed."""
        return replay.native_share(self._programs()) if self.replays_backbone() else 0.0

    def start_profile(self) -> None:
        for stage in self._stages.values():
            stage.eager_seconds = 0.0
        for program in self._programs():
            program.start_profile()

    def stop_profile(self) -> Counter[str]:
        """Seconds since start_profile() in each replayed op, and in each stage that ran eagerly."""
        seconds: Counter[str] = Counter()
        for program in self._programs():
            seconds.update(program.stop_profile())
        eager = {f"eager {name}": stage.eager_seconds for name, stage in self._stages.items()}
        seconds.update({name: spent for name, spent in eager.items() if spent})
        return seconds

    def _programs(self) -> list[replay.Program]:
        return [stage.program for stage in self._stages.values() if stage.program is not None]
