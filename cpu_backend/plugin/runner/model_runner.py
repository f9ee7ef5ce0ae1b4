"""vLLM's standalone CPU runner, with its per-step work replaced."""

from collections import defaultdict
from time import perf_counter
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch, InputBuffers
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from cpu_backend.plugin import compilation
from cpu_backend.plugin.runner import eager
from cpu_backend.plugin.runner.batch import Batch
from cpu_backend.plugin.runner.prompt_logprobs import PromptScorer
from cpu_backend.plugin.runner.recording import Recording, record
from cpu_backend.plugin.runner.sampler import Sampler
from cpu_backend.plugin.stored.programs import StoredPrograms
from cpu_backend.replay import MIN_TOKENS


class CPUModelRunner(StandaloneCPUModelRunner):
    """Prepares a batch, runs the model on it and samples.

    vLLM keeps loading, the KV cache, the request tables and the eager forward pass.
    """

    execute_model_state: Any
    prompt_logprobs_worker: Any
    _recording: Recording | None = None
    # What execute_model leaves for sample_tokens: hidden states or, from a decode, logits.
    _hidden: torch.Tensor | None = None
    _logits: torch.Tensor | None = None

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        super().__init__(config, device)
        # Recording takes a few rows, however few the scheduler will use.
        self.max_num_reqs: int = max(self.max_num_reqs, MIN_TOKENS)
        self.max_num_tokens: int = max(self.max_num_tokens, MIN_TOKENS)
        self.input_buffers = InputBuffers(self.max_num_reqs, self.max_num_tokens, device)
        # vLLM's embeddings would otherwise widen the ids in every step.
        self.input_buffers.input_ids = self.input_buffers.input_ids.long()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        states = self.req_states
        self._batch = Batch(states, self.input_buffers, self.block_tables)
        # The base class tells these two of each request that comes and goes.
        self.sampler = Sampler(self.vllm_config, states, self._batch)
        self.prompt_logprobs_worker = PromptScorer(
            states,
            self._batch,
            self.model.compute_logits,
            normalize=self.model_config.logprobs_mode.endswith("logprobs"),
        )

    @torch.inference_mode()
    def warm_up(self, stored: StoredPrograms | None) -> None:
        """Run a tiny step, so that a model we cannot run fails now, and record the steps."""
        _, hidden = self._dummy_run(MIN_TOKENS)
        if hidden is not None:
            self.model.compute_logits(hidden)
        if not self.model_config.enforce_eager and not compilation.wanted(self.vllm_config):
            # That step left one token per row and no cache slots, so any part of it is valid too.
            self._recording = record(self, stored)

    def forget_recording(self) -> None:
        """Steps run eagerly until the next warm-up."""
        self._recording = None

    @property
    def replays(self) -> bool:
        return self._recording is not None

    def execute_model(
        self, step: SchedulerOutput, intermediate_tensors: Any = None, **dummy_run: Any
    ) -> Any:
        if self._recording is None or dummy_run:
            started = perf_counter()
            result = super().execute_model(step, intermediate_tensors, **dummy_run)
            self._seconds["eager forward"] += perf_counter() - started
            return result

        if step.finished_req_ids or step.preempted_req_ids:
            self.finish_requests(step)
        if step.scheduled_new_reqs:
            self.add_requests(step)
        self.update_requests(step)
        tokens = step.total_num_scheduled_tokens
        if not tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self._batch.fill(step.num_scheduled_tokens)

        if tokens == len(step.num_scheduled_tokens) and not self.prompt_logprobs_worker.jobs:
            self._logits = self._recording.decode(tokens)
        else:
            self._hidden = self._recording.forward(tokens)
        return None

    def sample_tokens(self, grammar: GrammarOutput | None) -> ModelRunnerOutput | None:
        if not self.is_last_pp_rank:
            return super().sample_tokens(grammar)
        hidden, logits, eager_step = self._hidden, self._logits, self.execute_model_state
        self._hidden = self._logits = self.execute_model_state = None
        if eager_step is not None:
            hidden = eager_step.hidden_states
        if hidden is not None:
            logits = self._last_logits(hidden)
        if logits is None:
            return None  # execute_model failed, and the engine has its error.

        started = perf_counter()
        output = self.sampler(logits, grammar)
        if self.pp_handler is not None:
            eager.share_tokens(self.pp_handler, output.sampled_token_ids, eager_step.input_batch)
        if hidden is not None and self.prompt_logprobs_worker.jobs:
            self.prompt_logprobs_worker(hidden, output)
        self._seconds["sampling"] += perf_counter() - started
        return output

    @torch.inference_mode()
    def _last_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        started = perf_counter()
        logits = self.model.compute_logits(hidden[self._batch.last_tokens()])
        self._seconds["eager head"] += perf_counter() - started
        return logits

    def start_op_profile(self) -> None:
        self._seconds.clear()
        if self._recording is not None:
            self._recording.start_profile()

    def stop_op_profile(self) -> dict[str, float]:
        """Seconds since start_op_profile() in each replayed op, and in what is not replayed."""
        replayed = self._recording.stop_profile() if self._recording is not None else {}
        return {**replayed, **self._seconds}

    def shutdown(self) -> None:
        # These hold the weights and the KV cache.
        self._recording = self._hidden = self._logits = None
        self.prompt_logprobs_worker = None
        super().shutdown()

    # The base class's eager step calls the methods below. Its own need vLLM's CPU kernels.

    def prepare_inputs(self, step: SchedulerOutput, state: BatchReqState) -> InputBatch:
        self._batch.fill({each: step.num_scheduled_tokens[each] for each in state.req_ids})
        return eager.describe(self._batch, state, self.input_buffers)

    def prepare_attn(self, batch: InputBatch) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        tables = self.block_tables
        block_tables = tuple(table[: batch.num_reqs] for table in tables.input_block_tables)
        return block_tables, tables.slot_mappings[:, : batch.num_tokens]

    def postprocess_sampled(
        self, idx_mapping: torch.Tensor, sampled_tokens: torch.Tensor, **_: torch.Tensor
    ) -> None:
        """Take in the tokens that the last pipeline rank sampled. A seat of -1 has none."""
        for seat, (token,) in zip(idx_mapping.tolist(), sampled_tokens.tolist(), strict=True):
            if seat >= 0:
                self._batch.append(seat, token)
